"""The memory that a pair needs on each device, from its configs alone."""

import bisect
import contextlib
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from tts_jax.adapt.parameters import FullWeights
from tts_jax.errors import DeviceMemoryError, Error, gibibytes
from tts_jax.loading import buckets, hardware, meshes
from tts_jax.loading.pair import Pair
from tts_jax.models import sharding
from tts_jax.models.cache import PAGE_SIZE, pages_for
from tts_jax.models.network import HEAD, TABLE, Network
from tts_jax.options import DEFAULT_MAX_TOKENS, MeshShape
from tts_jax.planning.costs import Estimates, ModelSize
from tts_jax.system import hosts

# Masters, served weights, two moments and a gradient.
_ADAPTER_COPIES = 5
# The last good adapter, the one that may become it, and the one that an audit scores.
_AUDITED_COPIES = 12
# Logits, probabilities and their like, for the target and the drafter.
_LOGIT_COPIES = 6
_ATTENTION_TILE = 1024
_MOST_DEVICES = 1024
# Beside its draft, a round may commit the target's own token and those that a grammar forces.
_TOKENS_BESIDE_A_DRAFT = 16
# For the ends of prefixes, sliding-window layers have so many more windows, and a share of the pool's size.
_SPARE_WINDOWS, _SPARE_WINDOW_SHARE = 2, 1 / 32
_SHARE_OF_CACHE, _MARGIN = 0.75, 0.08


class Footprint(NamedTuple):
    """Bytes on each device.

    Attributes:
        drafter: Its weights and its cache.
        working: An estimate for activations.
    """

    weights: int
    cache: int
    drafter: int
    adaptation: int
    working: int

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {gibibytes(size)}" for name, size in self._asdict().items() if size)
        return f"{gibibytes(self.total)} ({parts})"


class Budget:
    """A pair on a mesh of devices that each have `memory` bytes for it, beside those `in_use`."""

    def __init__(self, pair: Pair, shape: MeshShape, memory: int, in_use: int = 0) -> None:
        self._pair, self.shape, self.memory, self._in_use = pair, shape, memory, in_use
        self._context = pair.target.model.config.context_length
        self._window = pair.target.model.config.window or 0
        self._mesh = meshes.abstract(shape, pair.target.model.config)
        self._footprints: dict[tuple[int, int], Footprint] = {}

    @classmethod
    def at_hand(cls, pair: Pair, asked: MeshShape | None) -> Self:
        """On the mesh that was `asked` for, or else on the first that holds a row of the default length."""
        config, devices = pair.target.model.config, hardware.device_count()
        shapes = meshes.candidates(config, devices, meshes.node_count(jax.devices()))
        shapes = [meshes.choose(config, devices, asked)] if asked else shapes
        # Engines that share a checkpoint share its weights, which the footprint counts anyway.
        shared = [x for each in (pair.target, pair.drafter) if each for x in each.on_devices(pair.dtype)]
        held = {id(x): x.addressable_data(0).nbytes for x in shared}
        in_use = max(hardware.bytes_in_use() - sum(held.values()), 0)
        memory, in_use = hosts.agreed((hardware.memory_bytes(shapes[0].size), in_use))
        *narrower, widest = (cls(pair, shape, max(memory - in_use, 0), in_use) for shape in shapes)
        tokens = buckets.holding(min(config.context_length, DEFAULT_MAX_TOKENS))
        return next((budget for budget in narrower if budget.fits(1, tokens)), widest)

    def footprint(self, rows: int, tokens: int) -> Footprint:
        if (rows, tokens) not in self._footprints:
            self._footprints[rows, tokens] = self._footprint(rows, tokens)
        return self._footprints[rows, tokens]

    def fits(self, rows: int, tokens: int) -> bool:
        return self.footprint(rows, tokens).total <= self.memory

    @functools.cached_property
    def batch_size(self) -> int:
        """The given one or the device's, halved until its rows leave most of the room to the cache."""
        pair, learner = self._pair, self._pair.decoder.learner
        alone = learner and learner.scope == "request" and isinstance(learner.trains, FullWeights)
        rows = pair.options.batch_size or (1 if alone else pair.device.batch_size * self.shape.data)
        while rows > 1 and self._room(rows) < max(_SHARE_OF_CACHE * self._room(1), 1):
            rows //= 2
        return rows

    @property
    def shards(self) -> int:
        """Each has its own rows and its own pool of pages."""
        return sharding.row_shards(self._mesh, self.batch_size)

    @functools.cached_property
    def pool_tokens(self) -> int:
        """The most that one pool could use and has room for."""
        useful = self.batch_size // self.shards * PAGE_SIZE * pages_for(self._context)
        room = self._room(self.batch_size)
        # The working memory is only an estimate, so pages that no single row needs leave it a margin.
        spare = min(int(_MARGIN * room), max(room - self._context, 0))
        whole_pages = (room - spare) // PAGE_SIZE
        if not self._window:
            return min(useful, whole_pages * PAGE_SIZE)
        # What the sliding-window layers do not need goes to the others.
        page, in_windows = self._page_bytes, self._cache(self._pair.target.model, 1, 0, window_pages=1)
        in_windows -= self._cache(self._pair.target.model, 1, 0)
        return PAGE_SIZE * bisect.bisect_right(
            range(1, useful // PAGE_SIZE + 1),
            whole_pages * page,
            key=lambda pages: pages * (page - in_windows) + self.window_pages(pages) * in_windows,
        )

    def window_pages(self, pages: int) -> int:
        """Those of the target's sliding-window layers beside a pool of `pages`. They never run out first."""
        rows = self.batch_size // self.shards + _SPARE_WINDOWS
        return self._window and min(self._held_in_windows(rows) + int(_SPARE_WINDOW_SHARE * pages), pages)

    @property
    def longest_row(self) -> int:
        return min(self._context, self.pool_tokens)

    def require_room(self, tokens: int) -> None:
        """Raises unless a row of the batch can hold so many tokens."""
        if tokens > self.longest_row:
            self.require(1, tokens)
            raise DeviceMemoryError(
                f"a prompt and answer of {tokens} tokens need more than the {self.longest_row} that the "
                f"cache holds beside {self.batch_size} rows; give a lower --max-tokens or --batch-size"
            )

    def require(self, rows: int, tokens: int) -> None:
        if not self.fits(rows, tokens):
            pair, devices = self._pair, f"each device of {self.shape}" if self._mesh else "the device"
            beside = f" beside the {gibibytes(self._in_use)} in use" if self._in_use else ""
            raise DeviceMemoryError(
                f"{pair.target.name} in {pair.dtype} with the drafter {pair.drafter_name} and a cache of "
                f"{rows} × {tokens} tokens needs {self.footprint(rows, tokens)}, but {devices} has "
                f"{gibibytes(self.memory)}{beside}; what would fit: {'; '.join(self.remedies(rows, tokens))}"
            )

    def remedies(self, rows: int, tokens: int) -> list[str]:
        """Changes that would each be enough."""
        pair, config, found = self._pair, self._pair.target.model.config, []
        needed = self.footprint(rows, tokens)
        if needed.total <= self.memory + self._in_use:
            found.append("dropping the engines and arrays that this process no longer needs")
        elif needed.total <= 0.9 * hardware.gpu_bytes() - self._in_use:
            found.append("XLA_PYTHON_CLIENT_MEM_FRACTION=0.9, set before JAX starts")
        halves = (rows >> power for power in range(1, rows.bit_length()))
        if fewer := next((each for each in halves if self.fits(each, tokens)), None):
            found.append(f"--batch-size {fewer}")
        if shorter := [size for size in buckets.SIZES if size < tokens and self.fits(rows, size)]:
            found.append(f"a prompt and answer of {shorter[-1]} tokens")
        for flag, changed in self._smaller_pairs().items():
            if Budget(changed, self.shape, self.memory).fits(rows, tokens):
                found.append(flag)
        for devices in (2**power for power in range(1, _MOST_DEVICES.bit_length())):
            shape = meshes.choose(config, devices)
            if Budget(pair, shape, self.memory).fits(rows, tokens):
                return [*found, f"{devices} such devices with --mesh {shape}"]
        return found or ["a smaller model"]

    def bytes_per_token(self, tokens: int, nodes: int = 1) -> int:
        """What the busiest device reads for `nodes` tokens, with its share of their experts."""
        seen = pages_for(min(tokens, self._window)) if self._window else None
        cached = self._cache(self._pair.target.model, 1, tokens, seen)
        return round(self.estimates.target.bytes_read(nodes)) + cached

    @functools.cached_property
    def estimates(self) -> Estimates:
        pair, drafter, size = self._pair, self._pair.decoder.drafter, None
        if pair.drafter:
            model, target = pair.drafter.model, self._target_tensors
            lent = {HEAD: target.get(HEAD, target[TABLE])} if HEAD in model.borrowable else {}
            size = self._size(
                model, lent | dict(pair.drafter.abstract_tensors(pair.dtype, pair.int8_drafter))
            )
        sizes = self._size(pair.target.model, self._target_tensors), size
        parallel, listens = drafter.free_length > 1, bool(drafter.taps)
        return Estimates(pair.device.speeds, *sizes, parallel, listens, pair.decoder.stride)

    def _size(self, model: Network[Any], tensors: Any) -> ModelSize:
        config, experts = model.config, model.config.experts
        read = {name: x for name, x in tensors.items() if HEAD not in tensors or "embed_tokens" not in name}
        routed = {name: read.pop(name) for name in list(read) if ".experts." in name}
        chosen = -(-experts.num_experts_per_tok // self.shape.expert) if experts else 0
        cache_bytes = (self._cache(model, 1, 2 * PAGE_SIZE) - self._cache(model, 1, PAGE_SIZE)) // PAGE_SIZE
        entries = cache_bytes / jnp.dtype(self._pair.dtype).itemsize
        return ModelSize(
            layers=config.num_hidden_layers,
            vocabulary=config.vocab_size,
            dense_bytes=self._bytes(model, read),
            expert_bytes=self._bytes(model, routed),
            expert_share=chosen * self.shape.expert / experts.num_experts if experts else 0,
            weight_bytes=max(jax.tree.leaves(read), key=lambda x: x.size).dtype.itemsize,
            cache_bytes=cache_bytes,
            cache_products=entries * config.num_attention_heads / config.num_key_value_heads,
        )

    def _room(self, rows: int) -> int:
        """The tokens that a pool could hold in every layer beside so many rows, in whole pages."""
        local_rows, page = rows // sharding.row_shards(self._mesh, rows), self._page_bytes
        # A recurrent state may have a copy for a prefix, and another while the batch changes size.
        copies = 2 * self._cache(self._pair.target.model, rows, 0) * (rows > 1)
        whole = self._cache(self._pair.target.model, rows, self._context)
        needed = self.footprint(rows, self._context)._replace(cache=whole)
        others = needed.total - local_rows * pages_for(self._context) * page
        return max(int(self.memory - others - copies) // page, 0) * PAGE_SIZE

    @property
    def _page_bytes(self) -> int:
        return PAGE_SIZE * sum(x.cache_bytes for x in (self.estimates.target, self.estimates.drafter) if x)

    def _held_in_windows(self, rows: int) -> int:
        """The most window pages that the rows of a shard hold at once.

        Each may be two rounds ahead of the host, and only one at a time reads a piece of its prompt.
        """
        ahead = 2 * (self._longest_draft + _TOKENS_BESIDE_A_DRAFT)
        return rows * (pages_for(self._window + ahead) + 1) + pages_for(self._pair.device.prefill_chunk)

    @functools.cached_property
    def _longest_draft(self) -> int:
        return max(shape.length for shape in self._pair.menu(1).shapes)

    def _smaller_pairs(self) -> dict[str, Pair]:
        """By the flag that gives each."""
        pair, pairs = self._pair, {}
        # Choosing again might wait for the Hub.
        chosen = pair.drafter_name if pair.options.drafter == "auto" else pair.options.drafter
        for name, value in {"drafter": "ngram", "dtype": "bfloat16", "quantize": "int8"}.items():
            # Some do not go with the other options.
            with contextlib.suppress(Error):
                options = pair.options.model_copy(update={"drafter": chosen, name: value})
                objects = pair.objects.without_drafter() if name == "drafter" else pair.objects
                changed = Pair(options, pair.opened, objects, on_cpu=pair.on_cpu, fetches=False)
                pairs[f"--{name} {value}"] = changed
        return pairs

    def _footprint(self, rows: int, tokens: int) -> Footprint:
        pair, decoder = self._pair, self._pair.decoder
        config, drafter = pair.target.model.config, pair.drafter and pair.drafter.model
        weights, drafter_weights, adapter = self._fixed

        local_rows, nodes = -(-rows // self.shape.data), max(shape.nodes for shape in pair.menu(rows).shapes)
        logits = 4 * local_rows * (1 + nodes) * config.vocab_size
        heads = config.num_attention_heads // math.gcd(self.shape.tensor, config.num_key_value_heads)
        scores = 4 * heads * pair.device.prefill_chunk * min(tokens, _ATTENTION_TILE)
        adapters = local_rows if decoder.learner and decoder.learner.scope == "request" else 1
        copies = _ADAPTER_COPIES + _AUDITED_COPIES * (pair.menu(rows).adapt == "auto")
        sharing = rows // sharding.row_shards(self._mesh, rows)
        in_windows = (
            min(self._held_in_windows(sharing), sharing * pages_for(tokens)) if self._window else None
        )
        return Footprint(
            weights=weights,
            cache=self._cache(pair.target.model, rows, tokens, in_windows),
            drafter=drafter_weights + (self._cache(drafter, rows, tokens) if drafter else 0),
            adaptation=adapter * adapters * copies + decoder.adapts * decoder.stride * logits,
            working=max(_LOGIT_COPIES * logits, 2 * scores + self._prefill_entries(tokens)),
        )

    @functools.cached_property
    def _target_tensors(self) -> Any:
        return self._pair.target.model.abstract_tensors(self._pair.dtype, self._pair.int8_target)

    @functools.cached_property
    def _fixed(self) -> tuple[int, int, int]:
        """The bytes of the target, the drafter and one adapter."""
        pair, learner = self._pair, self._pair.decoder.learner
        target = self._bytes(pair.target.model, self._target_tensors)
        if not pair.drafter:
            return target, 0, 0
        model = pair.drafter.model
        adapter = learner and jax.eval_shape(learner.fresh, model.abstract_tensors(pair.dtype))
        tensors = pair.drafter.abstract_tensors(pair.dtype, pair.int8_drafter)
        return target, self._bytes(model, tensors), self._bytes(model, adapter)

    def _prefill_entries(self, tokens: int) -> int:
        """A pass of prefill holds every layer's entries in float32 until it commits them."""
        config = self._pair.target.model.config
        own, recurrent = config.deltanet, len(config.recurrent_layers)
        each = 2 * config.num_key_value_heads * config.head_dim * (config.num_hidden_layers - recurrent)
        if own:
            each += recurrent * (
                own.num_value_heads * (own.key_head_dim + own.value_head_dim) + sum(own.widths)
            )
        width = self._pair.device.prefill_widths(tokens, recurrent > 0)[1]
        return 4 * width * each // math.gcd(self.shape.tensor, config.num_key_value_heads)

    def _cache(self, model: Network[Any], rows: int, tokens: int, window_pages: int | None = None) -> int:
        pools = sharding.row_shards(self._mesh, rows)
        return self._bytes(model, model.abstract_cache(rows, tokens, self._pair.dtype, pools, window_pages))

    def _bytes(self, model: Network[Any], arrays: Any) -> int:
        return sharding.bytes_per_device(arrays, self._mesh, model.config)
