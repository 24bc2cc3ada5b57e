"""Finds the workers behind SGLang's router. It passes no change on, so each is asked itself."""

import ipaddress
import re
import urllib.parse

from specdial.errors import SpecdialError
from specdial.operating import addresses
from specdial.operating.client import Client, RequestError

IN_METRICS = re.compile(r'^sgl_router_worker_health\{.*?worker_url="(.*?)"', re.MULTILINE)
DP_RANK = re.compile(r"@\d+$")  # Under --dp-aware, a worker is listed once for each rank.
REFUSED = (401, 403)


def workers(as_server: list[Client], as_router: Client) -> list[str] | None:
    """Their URLs as the router has them, or None if this is no router.

    The clients have one URL: with each key that may open a server, and with the router's key.
    """
    listed = _found(as_server, as_router)
    if listed == []:
        raise SpecdialError("This router lists no workers. Wait until they have started.")
    return listed and sorted({DP_RANK.sub("", url) for url in listed})


def _found(as_server: list[Client], as_router: Client) -> list[str] | None:
    """The router's key can add workers, so it goes only to what has shown itself to be a router."""
    for client in as_server:
        try:
            return _listed(client)
        except RequestError as error:
            if error.status not in REFUSED:
                raise
            if error.status == 403 and as_router.key == client.key:
                return None  # A proxy may let only a server's own routes through.
            # A server has one key for both routes.
            if _read(client, "/server_info")[0] != error.status:
                return _unlocked(as_router)
    return None


def _unlocked(router: Client) -> list[str] | None:
    try:
        return _listed(router)
    except RequestError as error:
        if error.status not in REFUSED:
            raise
        raise SpecdialError(
            f"It answered {error.status} on /workers. Give the router's key with --router-key."
        ) from None


def _listed(client: Client) -> list[str] | None:
    """A router may pass /server_info on to one worker, so that route cannot tell what it is."""
    try:
        listing = client.call("/workers")
    except RequestError as error:
        # sgl-router lacks the route, and names its workers only in its metrics.
        if error.status == 501 or (error.status == 404 and not error.body):
            return IN_METRICS.findall(_read(client, "/metrics")[1]) or None
        if error.status in REFUSED or error.status >= 500:
            raise
        return None
    except (ValueError, RecursionError):
        return None
    match listing:
        case {"workers": list(found)} if all(isinstance(each, dict) for each in found):
            # An external one is another company's API, which must not see our keys.
            return [str(e.get("url") or "") for e in found if e.get("runtime_type") != "external"]
    return None


def _read(client: Client, path: str) -> tuple[int, str]:
    try:
        return 200, str(client.call(path))
    except RequestError as error:
        return error.status, ""


def address(worker: str, router: str) -> str:
    """Where this machine finds a worker. To a router, a loopback address is its own machine."""
    if worker.startswith("grpc"):
        raise SpecdialError("It has a worker on gRPC, and specdial needs HTTP.")
    url = addresses.base_url(worker)
    if url is None:
        raise SpecdialError("It lists a worker with a password or no valid URL. Name that one.")
    parts, host = urllib.parse.urlsplit(url), str(urllib.parse.urlsplit(router).hostname)
    if _is_local(host) or not _is_local(str(parts.hostname)):
        return url
    host = f"[{host}]" if ":" in host else host
    return parts._replace(netloc=f"{host}:{parts.port}" if parts.port else host).geturl()


def _is_local(host: str) -> bool:
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return number.is_loopback or number.is_unspecified
