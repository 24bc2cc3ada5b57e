"""What the patches call. Each passes the release that its series was written for.

A server starts in four phases. The last three are in releases/startup.py.

1. `configure` and `review` check and complete the arguments, in the launching process.
2. `prepare` plans the graphs and their memory, in each scheduler, before it has workers.
3. `attach` builds the switch, the driver and the step loop, once the weights are loaded.
4. `self_check` proves each kind of step, before the first request.
"""

from typing import Any

from specdial.catalog.supported import RELEASES
from specdial.errors import check_all
from specdial.releases import adapters, gate
from specdial.releases.common import lookup_flags
from specdial.runtime.requests import accept_rates, opt_out, scoring
from specdial.runtime.requests.streams import own_top_logprobs, token_by_token
from specdial.runtime.weights import backup
from specdial.wrapping import on_import, replace, wrap


def use_cpu(release: str) -> None:
    """First thing in `import sglang`, when SPECDIAL_CPU=1."""
    adapters.cpu_installer(release)()


def respell(words: list[str]) -> list[str]:
    """Before the command line is parsed, if it has one of vLLM's ways to write its config."""
    from specdial.vllm_config.spellings import gathered

    return gathered(words)


def translate(release: str, server_args: Any) -> None:
    """Before the server's arguments are resolved. It turns other ways to ask into SGLang's."""
    gate.check_tree(release)
    adapters.launch(release).translate(server_args)


def configure(release: str, server_args: Any) -> None:
    """While the server's arguments are resolved, if any of ours is set."""
    from specdial.releases.common.drafts import require_sound
    from specdial.releases.common.refusals import require_release

    gate.check_tree(release)
    launch = adapters.launch(release)
    args, target = launch.with_target(server_args)
    lookup_flags.require_feature(args)
    check_all(
        lambda: launch.configure(server_args),
        lambda: require_release(args, release),
        lambda: require_sound(release, args, target),
    )


def explain(server_args: Any, error: BaseException) -> None:
    """When SGLang refuses arguments that specdial has added to. It may raise a plainer error."""
    lookup_flags.explain(server_args, error)


def split_runs(events: Any, tokenizer: Any, sampling: dict[str, Any], incremental: bool) -> Any:
    """Around a stream that tool or reasoning parsers read. It then has an event for each token."""
    return token_by_token(events, tokenizer, sampling, incremental)


def recount(meta_info: dict[str, Any]) -> None:
    """Once SGLang has put its figures of speculation into a finished request's reply."""
    accept_rates.recount(meta_info)


def review(release: str, server_args: Any) -> None:
    """Once the arguments are resolved, if the switch is in use: SGLang turns things on late."""
    launch = adapters.launch(release)
    gate.refuse_launch(*launch.with_target(server_args))
    launch.review(server_args)


def receive(manager: Any) -> None:
    """In each tokenizer manager, if the switch is in use."""
    from specdial.releases.common.launch import has_room_beyond_context

    release = gate.check_tree()
    args, _ = adapters.launch(release).with_target(manager.server_args)
    gate.refuse_requests(manager)
    wrap(manager, "generate_request", opt_out.generate)
    if not lookup_flags.is_alone(args):  # With no draft, scoring is a plain server's.
        wrap(manager, "generate_request", scoring.generate)
    if has_room_beyond_context(manager.model_config):  # so a request gets a plain server's context
        replace(manager, num_reserved_tokens=0)

    @on_import("sglang.srt.entrypoints.openai.serving_chat")
    def chat(module: Any) -> None:
        if not RELEASES[release].since("0.5.21"):
            wrap(module.OpenAIServingChat, "_process_logprobs_tokens", own_top_logprobs)

    @on_import("sglang.srt.entrypoints.ollama.serving")
    def ollama(module: Any) -> None:
        wrap(module.OllamaServing, "handle_chat", opt_out.check_first)
        wrap(module.OllamaServing, "handle_generate", opt_out.check_first)


def prepare(release: str, scheduler: Any) -> Any:
    """In each scheduler, before its workers exist. Call `attach()` on the result once they do."""
    from specdial.releases.startup import Attachment

    gate.check_tree(release)
    if scheduler.server_args.enable_memory_saver:
        backup.give_own_pool()
    return Attachment(release, scheduler)
