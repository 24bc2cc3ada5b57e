"""`specdial status` and `set` with a router's URL. The workers are stand-ins."""

import argparse
import json

import pytest

from specdial.operating import replicas, routers
from support import router
from support.monitoring import eventually
from support.replicas import CHANGE, INFO

LIST = "/workers"
real_router = pytest.mark.slow


@pytest.fixture
def worker(replica, tmp_path):
    def start(**options):
        server = replica(model_path=str(tmp_path), **options)
        server.fixed["/model_info"] = 200, {"model_path": str(tmp_path)}
        return server

    return start


def listing(*urls):
    return {LIST: (200, {"workers": [{"url": url} for url in urls]})}


def thresholds(*servers):
    return [rank.settings.threshold for server in servers for rank in server.ranks]


@real_router
def test_a_worker_that_is_listed_for_each_rank_is_asked_once_and_with_its_own_keys(worker, command):
    workers = [worker(ranks=2, dp_size=2, keys={INFO: "read", CHANGE: "write"}) for _ in range(2)]
    urls = sorted(each.url for each in workers)
    flags = ["--worker-urls", *urls, "--dp-aware", "--api-key", "read"]
    flags += ["--control-plane-api-keys", "id:name:admin:list"]
    keys = ["--api-key", "read", "--admin-api-key", "write"]
    with router.running([f"{u}@{r}" for u in urls for r in (0, 1)], *flags, key="list") as front:
        code, out, err = command("set", 4, front.url, *keys)
        assert (code, out, thresholds(*workers)) == (1, "", [8] * 4)
        assert "It answered 401 on /workers. Give the router's key with --router-key." in err

        code, out, err = command("set", 4, front.url, urls[0], *keys, "--router-key", "list")
    assert (code, err, thresholds(*workers)) == (0, "", [4] * 4)
    assert out.splitlines() == [f"{url}: 8 -> 4" for url in urls]
    assert [each.asked.count(CHANGE) for each in workers] == [1, 1]


@real_router
def test_behind_a_pd_router_an_unhealthy_worker_is_changed_and_a_dead_one_named(worker, command):
    stock = worker(disaggregation_mode="prefill", internal_states=[{}])
    ours = worker(disaggregation_mode="prefill")
    sound, unhealthy = worker(), worker()
    flags = ["--pd-disaggregation", "--prefill", stock.url, "--prefill", ours.url]
    flags += ["--decode", sound.url, "--decode", unhealthy.url]
    flags += ["--health-check-interval-secs", 1, "--health-failure-threshold", 1]
    with router.running([each.url for each in (stock, ours, sound, unhealthy)], *flags) as front:
        unhealthy.fixed["/health"] = 503, {}
        eventually(
            lambda: not all(each["is_healthy"] for each in front.call(LIST)["workers"]), "a fault"
        )
        code, out, err = command("set", "off", front.url)
        assert (code, err, thresholds(ours, sound, unhealthy)) == (0, "", [0, 0, 0])
        assert f"{stock.url}: not changed: a prefill server without specdial" in out
        assert CHANGE not in stock.asked

        unhealthy.fixed[INFO] = 503, {"detail": "dead"}
        code, out, err = command("status", front.url)
    assert (code, err) == (1, f"specdial: {unhealthy.url}: It answered 503: dead\n")
    assert f"{ours.url}: a prefill server, which never switches" in out
    assert [line.split()[1:3] for line in out.splitlines() if sound.url in line] == [["0", "0"]]


def test_the_admin_key_goes_only_with_a_change_to_a_worker_that_has_specdial(replica, command):
    ours, other, hosted = replica(), replica(fixed={INFO: (404, {})}), replica()
    front = replica(fixed=listing(ours.url, other.url))
    front.fixed[LIST][1]["workers"].append({"url": hosted.url, "runtime_type": "external"})
    for name in (["status"], ["set", "4"]):
        assert command(*name, front.url, "--admin-api-key", "write")[0] == 1
    assert (front.keys_seen, other.keys_seen) == ({(LIST, None)}, {(INFO, None)})
    assert (ours.keys_seen, hosted.asked) == ({(INFO, None), (CHANGE, "Bearer write")}, [])


def test_a_server_that_guards_every_route_is_not_taken_for_a_router(replica, command):
    server = replica(keys=dict.fromkeys((LIST, INFO, CHANGE), "one"))
    assert command("set", 4, server.url, "--admin-api-key", "one")[0] == 0
    assert command("status", server.url, "--api-key", "one", "--router-key", "other")[0] == 0


@pytest.mark.parametrize("answer", [400, 403, 405])
def test_nor_is_one_behind_a_proxy_that_bars_other_routes(replica, command, answer):
    assert command("set", 4, replica(fixed={LIST: (answer, {})}).url)[0] == 0


@pytest.mark.parametrize("keys", [{}, dict.fromkeys((LIST, INFO, "/metrics"), "read")], ids=str)
def test_the_routers_key_goes_to_no_server(replica, command, keys):
    named, listed = replica(keys=keys), replica(keys=keys)
    front = replica(keys={LIST: "list"}, fixed=listing(listed.url))
    for given in (["--api-key", "read"], ["--api-key", "wrong"], []):
        command("set", 4, front.url, named.url, "--router-key", "list", *given)
    assert thresholds(named, listed) == [4, 4]
    assert "Bearer list" not in {key for each in (named, listed) for _, key in each.keys_seen}
    assert {path for path, key in front.keys_seen if key == "Bearer list"} == {LIST}


@pytest.mark.parametrize(
    ("answer", "given", "fault"),
    [
        (401, ["--api-key", "read", "--router-key", "wrong"], "with --router-key"),
        (401, ["--admin-api-key", "read"], "with --router-key"),
        (403, ["--api-key", "read", "--router-key", "a user's"], "403 on /workers"),
        (503, ["--api-key", "read"], "It answered 503"),
    ],
)
def test_one_worker_is_not_shown_for_a_router_that_lists_none(
    replica, command, answer, given, fault
):
    """Later routers pass /server_info on to one worker, with the caller's key."""
    front = replica(keys={INFO: "read"}, fixed={LIST: (answer, {})})
    code, out, err = command("status", front.url, "--json", *given)
    assert (code, json.loads(out)["servers"][0]["ranks"], fault in err) == (1, [], True)


@pytest.mark.parametrize("answer", [(501, {}), (404, b"")])
def test_a_router_that_names_its_workers_only_in_its_metrics(replica, command, answer):
    """As the source of sgl-router has it. Its /server_info is that of any one worker."""
    workers = [replica(), replica()]
    lines = [f'sgl_router_worker_health{{worker_url="{each.url}"}} 1' for each in workers]
    front = replica(fixed={LIST: answer, "/metrics": (200, "\n".join(["# HELP", *lines]))})
    assert command("set", 4, front.url)[0] == 0
    assert thresholds(*workers, front) == [4, 4, 8]


def test_each_asking_finds_the_workers_anew(replica):
    first, second = replica(), replica()
    front = replica(fixed=listing(first.url))
    parser = argparse.ArgumentParser()
    replicas.add_arguments(parser)
    servers = replicas.Servers(parser.parse_args([front.url]))
    for expected in (first, second):
        front.fixed.update(listing(expected.url))
        assert [answer.url for answer in servers.ask(replicas.Replica.status)] == [expected.url]


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("grpc://{host}", "It has a worker on gRPC"),
        ("http://me:secret@{host}", "It lists a worker with a password or no valid URL"),
        ("http://{host}/\x1b[2J", "It lists a worker with a password or no valid URL"),
        ("", "It lists a worker with a password or no valid URL"),
    ],
)
def test_a_worker_that_cannot_be_asked_is_a_failure_and_the_others_go_on(
    replica, command, url, fault
):
    good, bad = replica(), replica()
    front = replica(fixed=listing(good.url, url.format(host=bad.url.removeprefix("http://"))))
    code, out, err = command("set", 4, front.url, "--json")
    assert (code, thresholds(good), bad.asked) == (1, [4], [])
    assert err.startswith(f"specdial: {front.url}: {fault}")
    assert (json.loads(out)["ok"], "secret" in out + err) == (False, False)


def test_a_change_that_reaches_no_server_is_a_failure(replica, command):
    front = replica(fixed=listing())
    code, _, err = command("set", 4, front.url)
    assert (code, "This router lists no workers" in err) == (1, True)
    front.fixed.update(listing(replica(disaggregation_mode="prefill", internal_states=[{}]).url))
    code, out, _ = command("set", 4, front.url, "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("listed", "front", "found"),
    [
        ("http://127.0.0.1:1", "https://a.invalid:9", "http://a.invalid:1"),
        ("http://0.0.0.0:1", "http://[2001:db8::1]:9", "http://[2001:db8::1]:1"),
        ("http://localhost", "http://a.invalid:9", "http://a.invalid"),
        ("http://b.invalid:1", "http://a.invalid:9", "http://b.invalid:1"),
        ("http://[::1]:1", "http://localhost:9", "http://[::1]:1"),
    ],
)
def test_a_distant_routers_loopback_is_not_ours(listed, front, found):
    assert routers.address(listed, front) == found
