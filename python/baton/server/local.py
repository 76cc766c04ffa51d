"""Starts a worker's engine and the front end over it. The HTTP server and `baton.Engine` both begin here."""

import asyncio
import logging
import os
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
from baton.server.kv_events import open_publisher
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.prefix_index import PrefixIndex
from baton.server.roles import Roles, listen_for_bootstrap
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
    roles: Roles | None = None
    storing: ResponseStoreArgs = field(default_factory=ResponseStoreArgs)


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
        engine = await stack.enter_async_context(EngineClient.spawn(args))
        start, config, text = await asyncio.to_thread(_read_model, args)
        card = _card(args, config, text)
        ready = await engine.start(start)

        card = structs.replace(card, context_length=ready.context_length)
        metrics = Metrics(card.served_model_name, args.mode, engine, args.topology)
        metrics.count_kernel_fallbacks(ready.kernels)
        observer = Observer(metrics, ObserverOptions.of(args, args.decode_log_interval))
        frontend = Frontend(engine, card, text, observer, _frontend_options(args))
        engine.on_update = frontend.observe_engine
        stack.callback(frontend.close)
        roles = Roles(args, frontend, engine, ready, stack)
        if bootstrap_listener is not None:
            await roles.serve_bootstrap(bootstrap_listener)
        settings = public_values(args) | ready.choices | {"kernels": to_builtins(ready.kernels)}
        layout, index = ready.identity.layouts[0], PrefixIndex()
        engine.on_cache_events.append(index.apply)
        if args.kv_events is not None:
            opening = open_publisher(args.kv_events, args.host, args.topology.dp_ranks, layout.page_size)
            engine.on_public_events = (publisher := await stack.enter_async_context(opening)).publish
            settings["kv_events"] = publisher.description
        has_only_windows = layout.groups[0].window is not None
        cache = layout.page_size, has_only_windows, ready.manager_port or 0
        peering = Peering(*cache, roles.can_switch, ready.attention_tokens, engine.weights)
        yield LocalWorker(frontend, engine, ready.identity.fingerprint, settings, peering, index, roles, args)


@asynccontextmanager
async def start_other_node(args: ServerArgs) -> AsyncIterator[ChildProcesses]:
    """Starts a node other than node 0. It has only ranks, which node 0's engine drives."""
    args = _with_usable_mode(args)
    async with spawn_children(args) as children:
        children.start((await asyncio.to_thread(_read_model, args))[0])
        yield children


def _with_usable_mode(args: ServerArgs) -> ServerArgs:
    if args.is_embedding and args.mode.hands_off:
        logger.warning("--disaggregation-mode is ignored: an embedding is computed where it is answered")
        return replace(args, disaggregation_mode=Mode.UNIFIED.flag)
    return args


def _frontend_options(args: ServerArgs) -> FrontendOptions:
    return FrontendOptions(
        mode=args.mode,
        default_bootstrap_port=args.disaggregation_bootstrap_port,
        allowed_peers=comma_list(args.disaggregation_allowed_peers),
        random_seed=args.random_seed,
        priority_sign=args.enable_priority_scheduling * (-1 if args.schedule_low_priority_values_first else 1),
        max_queued=args.max_queued_requests,
    )


def locate_model(args: ServerArgs) -> Path:
    weights = args.load_format != "dummy"
    return locate(args.model_path, revision=args.revision, download_dir=args.download_dir, weights=weights)


def _read_model(args: ServerArgs) -> tuple[Start, ModelConfig, TextFiles]:
    folder = locate_model(args)
    config = read_config(folder, args.config_overrides())
    check_topology(config, args.topology, args.ep_num_redundant_experts)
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


def _read_text(args: ServerArgs, folder: Path) -> TextFiles:
    if args.tokenizer_path is not None:
        folder = locate(args.tokenizer_path, download_dir=args.download_dir, weights=False)
    return read_text_files(folder, Path(args.chat_template) if args.chat_template else None)


def _card(args: ServerArgs, config: ModelConfig, text: TextFiles) -> ModelCard:
    """Builds the model card before the weights load, so that a mistake in a flag shows at once."""
    card = ModelCard(
        served_model_name=args.served_model_name or args.model_path,
        model_path=args.model_path,
        tokenizer_path=args.tokenizer_path or args.model_path,
        model_type=config.model_type,
        architectures=(config.architecture,),
        vocab_size=config.vocab_size,
        context_length=sys.maxsize,  # until the engine has sized its pool
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=config.sampling_defaults if args.sampling_defaults == "model" else {},
        embedding_size=config.hidden_size if args.is_embedding else None,
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        has_tokenizer=not args.skip_tokenizer_init,
        template_variables=args.template_variables(),
        stream_interval=args.stream_interval,
        streams_increments=args.incremental_streaming_output,
        truncates=args.allow_auto_truncate,
        load_format=args.load_format,
    )
    card = with_parsers(card, text)
    return structs.replace(card, preferred_sampling=read_preferred(args.preferred_sampling_params, card))
