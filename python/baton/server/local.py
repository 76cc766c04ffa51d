"""Starts a worker's engine and the front end over it. The HTTP server and `baton.Engine` both begin here."""

import asyncio
import logging
import os
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs, to_builtins

from baton.config.response_store import ResponseStoreArgs
from baton.config.server_args import ServerArgs, comma_list
from baton.engine.client import EngineClient
from baton.engine.launch import ChildProcesses, spawn_children
from baton.engine.messages import Start
from baton.models.config import ModelConfig, read_config
from baton.models.expert_location import initial_placements
from baton.models.loader.source import locate, locate_draft
from baton.models.sizing import check_topology
from baton.server.api.sampling import read_preferred
from baton.server.frontend import Frontend, FrontendOptions
from baton.server.group import FrontEndGroup
from baton.server.kv_events import open_publisher
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.prefix_index import PrefixIndex
from baton.server.roles import RoleSwitcher, listen_for_bootstrap
from baton.server.text.defaults import with_parsers, with_template
from baton.server.text.files import NO_TEXT_FILES, TextFiles, read_text_files
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import ModelCard, Peering
from baton.storage.options import read_store_options
from baton.utils.auth import PeerSecrets
from baton.utils.errors import StartupError
from baton.utils.flags import public_values
from baton.utils.grammar import Vocabulary
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalWorker:
    """A running worker in this process: its front end, and the client of its engine."""

    frontend: Frontend
    engine: EngineClient
    fingerprint: dict[str, str]
    settings: dict[str, Any]  # the flags as they took effect, without secrets
    peering: Peering = field(default_factory=Peering)
    index: PrefixIndex = field(default_factory=PrefixIndex)
    roles: RoleSwitcher | None = None
    storing: ResponseStoreArgs = field(default_factory=ResponseStoreArgs)


@dataclass(frozen=True)
class FrontEndSettings:
    """What the first front end has found out, and passes to the others."""

    args: ServerArgs
    card: ModelCard
    text: TextFiles


@asynccontextmanager
async def start_worker(args: ServerArgs) -> AsyncIterator[LocalWorker]:
    if args.node_rank:
        raise StartupError("Only node 0 takes requests; start the others with `python -m launch_server`.")
    args = _with_usable_mode(args)
    if args.hicache_storage_backend is not None:  # so that a mistake shows before the weights load
        read_store_options(args.hicache_storage_backend, args.hicache_storage_backend_extra_config, os.environ)
    async with AsyncExitStack() as stack:
        bootstrap_listener = None
        if args.mode is Mode.PREFILL:
            bootstrap_listener = stack.enter_context(listen_for_bootstrap(args))
        children = await stack.enter_async_context(spawn_children(args))
        connecting = EngineClient.connect(children.engine_sockets[0], args.watchdog_timeout, children)
        engine = await stack.enter_async_context(connecting)
        start, config, text = await asyncio.to_thread(_read_model, args)
        card = _card(args, config, text)
        children.start(start)
        settings, engines = FrontEndSettings(args, card, text), children.engine_sockets
        group = await stack.enter_async_context(
            FrontEndGroup.start(len(engines), "baton.server.node", settings, engines)
        )
        worker = await _attach(settings, engine, group, stack)
        await engine.flush_cache()  # its answer proves that commands arrive
        shutil.rmtree(children.folder)  # every socket is connected

        # What there is one of in a worker
        ready, frontend = await engine.started(), worker.frontend
        frontend.metrics.count_kernel_fallbacks(ready.kernels)
        engine.on_update = frontend.observe_engine
        if bootstrap_listener is not None and worker.roles is not None:
            await worker.roles.serve_bootstrap(bootstrap_listener)
        if args.kv_events is not None:
            opening = open_publisher(args.kv_events, args.host, args.topology.dp_ranks, worker.peering.page_size)
            engine.on_public_events = (publisher := await stack.enter_async_context(opening)).publish
            worker.settings["kv_events"] = publisher.description
        yield worker


@asynccontextmanager
async def join_worker(
    settings: FrontEndSettings, group: FrontEndGroup, engine_socket: socket.socket
) -> AsyncIterator[LocalWorker]:
    """Starts a front end other than the first, over the engine that the first has started."""
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(EngineClient.connect(engine_socket, settings.args.watchdog_timeout))
        yield await _attach(settings, engine, group, stack)


async def _attach(
    settings: FrontEndSettings, engine: EngineClient, group: FrontEndGroup, stack: AsyncExitStack
) -> LocalWorker:
    args, index = settings.args, PrefixIndex()
    engine.on_cache_events.append(index.apply)
    ready = await engine.started()
    card = structs.replace(settings.card, context_length=ready.context_length)
    metrics = Metrics(card.served_model_name, args.mode, engine, args.topology)
    observer = Observer(metrics, ObserverOptions.of(args, args.decode_log_interval))
    frontend = Frontend(engine, card, settings.text, observer, _frontend_options(args, group))
    stack.callback(frontend.close)
    roles, layout = RoleSwitcher(args, frontend, engine, ready, stack), ready.identity.layouts[0]
    cache = layout.page_size, layout.groups[0].window is not None, ready.manager_port or 0
    peering = Peering(*cache, roles.can_switch, ready.attention_tokens, ready.weights)
    flags = public_values(args) | ready.choices | {"kernels": to_builtins(ready.kernels)}
    return LocalWorker(frontend, engine, ready.identity.fingerprint, flags, peering, index, roles, args)


@asynccontextmanager
async def start_other_node(args: ServerArgs) -> AsyncIterator[ChildProcesses]:
    """Starts a node other than node 0. It has only ranks, and perhaps their scheduler."""
    args = _with_usable_mode(args)
    async with spawn_children(args) as children:
        children.start((await asyncio.to_thread(_read_model, args))[0])
        logger.info("Joining node 0 at %s, for which it waits up to %g s", args.dist_init_addr, args.dist_timeout)
        yield children


def _with_usable_mode(args: ServerArgs) -> ServerArgs:
    if args.is_embedding and args.mode.hands_off:
        logger.warning("--disaggregation-mode is ignored: an embedding is computed where it is answered")
        return replace(args, disaggregation_mode=Mode.UNIFIED.flag)
    return args


def _frontend_options(args: ServerArgs, group: FrontEndGroup) -> FrontendOptions:
    return FrontendOptions(
        mode=args.mode,
        default_bootstrap_port=args.disaggregation_bootstrap_port,
        allowed_peers=comma_list(args.disaggregation_allowed_peers),
        random_seed=args.random_seed,
        priority_sign=args.enable_priority_scheduling * (-1 if args.schedule_low_priority_values_first else 1),
        max_queued=args.max_queued_requests,
        group=group,
    )


def locate_model(args: ServerArgs) -> Path:
    weights = args.load_format != "dummy"
    return locate(args.model_path, revision=args.revision, download_dir=args.download_dir, weights=weights)


def _read_model(args: ServerArgs) -> tuple[Start, ModelConfig, TextFiles]:
    folder = locate_model(args)
    config = read_config(folder, args.config_overrides())
    check_topology(config, args.topology, args.ep_num_redundant_experts)
    _check_diffusion(args, config)
    if args.maps_experts:
        initial_placements(args.init_expert_location, config, args.ep_num_redundant_experts, args.topology.ep)
    text = NO_TEXT_FILES if args.skip_tokenizer_init else with_template(_read_text(args, folder), config.model_type)
    end_tokens = Tokenizer(text).end_tokens(config.eos_token_ids, config.vocab_size)
    if args.speculative_draft_model_path is not None:
        draft = locate_draft(args.speculative_draft_model_path, args.download_dir, args.load_format != "dummy")
        args = replace(args, speculative_draft_model_path=str(draft))
    vocabulary = Vocabulary(text.tokenizer_json, config.vocab_size, end_tokens)
    secrets = PeerSecrets.of(args.peer_secret, args.keys)
    return Start(replace(args, api_key=None, admin_api_key=None), str(folder), vocabulary, secrets), config, text


def _check_diffusion(args: ServerArgs, config: ModelConfig) -> None:
    if config.blocks is None and (args.dllm_algorithm or args.dllm_algorithm_config):
        raise StartupError(f"{config.architecture} is no diffusion model; leave out --dllm-algorithm and its config.")
    if config.blocks is not None and (args.speculative_algorithm or args.is_embedding):
        flag = "--is-embedding" if args.is_embedding else "--speculative-algorithm"
        raise StartupError(
            f"{config.architecture} is a diffusion model, for which {flag} has no meaning; leave it out."
        )


def _read_text(args: ServerArgs, folder: Path) -> TextFiles:
    if args.tokenizer_path is not None:
        folder = locate(args.tokenizer_path, download_dir=args.download_dir, weights=False)
    return read_text_files(folder, Path(args.chat_template) if args.chat_template else None)


def _card(args: ServerArgs, config: ModelConfig, text: TextFiles) -> ModelCard:
    """Builds the model card before the weights load, so that a mistake in a flag shows at once."""
    defaults = dict(config.sampling_defaults) if args.sampling_defaults == "model" else {}
    if config.blocks is not None:
        defaults.pop("repetition_penalty", None)  # which would get every chat refused
    card = ModelCard(
        served_model_name=args.served_model_name or args.model_path,
        model_path=args.model_path,
        tokenizer_path=args.tokenizer_path or args.model_path,
        model_type=config.model_type,
        architectures=(config.architecture,),
        vocab_size=config.vocab_size,
        context_length=sys.maxsize,  # until the engine has sized its pool
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=defaults,
        embedding_size=config.hidden_size if args.is_embedding else None,
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        has_tokenizer=not args.skip_tokenizer_init,
        template_variables=args.template_variables(),
        stream_interval=args.stream_interval,
        streams_increments=args.incremental_streaming_output,
        truncates=args.allow_auto_truncate,
        load_format=args.load_format,
        is_diffusion=config.blocks is not None,
    )
    card = with_parsers(card, text)
    return structs.replace(card, preferred_sampling=read_preferred(args.preferred_sampling_params, card))
