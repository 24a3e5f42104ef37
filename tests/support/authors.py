"""Tiny random drafters, built and run by their authors' code.

Each class saves a checkpoint, and its `logits(text, path)` follow `text` and then the drafted `path`.
"""

import json
import sys
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import tiny

# speculators imports these for training alone.
sys.modules.setdefault("hs_connectors", mock.MagicMock())
with mock.patch.dict(sys.modules, datasets=mock.MagicMock()) as modules:
    import speculators.models as speculators

    imported = {name: module for name, module in modules.items() if name != "datasets"}
sys.modules.update(imported)

import dflash.model as zlab  # noqa: E402
from specforge.modeling import draft as specforge  # noqa: E402

torch.compiler.set_stance("force_eager")

TARGET = tiny.model(num_hidden_layers=6)
MASK, BLOCK = 250, 5
LAYERS = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rope_theta": 300.0,
    "rms_norm_eps": 1e-3,
}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "use_sliding_window": True,
}
KEPT = torch.tensor([token for token in range(256) if token % 5])


def features(text, taps):
    """After this many layers, for every position of the text but its last."""
    streams = TARGET(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([streams[tap] for tap in taps], -1)


def causal(size, window=None):
    behind = torch.arange(size)[:, None] - torch.arange(size)
    return torch.where((behind >= 0) & (behind < (window or size)), 0, -torch.inf)[None, None]


class Authors:
    window = None
    unsaved = ()

    def prepare(self, built, config):
        self.built, self.config = tiny.randomise(built, seed=3), config
        if getattr(built, "d2t", None) is not None:
            built.d2t.copy_(KEPT - torch.arange(len(KEPT)))
        for name, lent in {"embed_tokens": TARGET.model.embed_tokens, "lm_head": TARGET.lm_head}.items():
            if f"{name}.weight" in self.unsaved:
                getattr(built, name).weight.copy_(lent.weight)

    def tensors(self):
        state = self.built.state_dict()
        return {
            name: x.clone() for name, x in state.items() if not name.startswith(("verifier_", *self.unsaved))
        }

    def save(self, folder):
        (folder / "config.json").write_text(json.dumps(self.config))
        safetensors.torch.save_file(self.tensors(), folder / "model.safetensors")
        return folder

    def load(self, folder):
        """Takes on the weights of an exported drafter."""
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        assert stored.keys() == self.tensors().keys()
        names = self.built.state_dict()
        self.built.load_state_dict(
            {n if n in names else f"{n}.weight": x for n, x in stored.items()}, strict=False
        )

    def widened(self, logits):
        return logits if len(logits) == 256 else torch.full((256,), -torch.inf).index_copy(0, KEPT, logits)


def _block(text):
    return TARGET.model.embed_tokens(torch.tensor([[text[-1], *[MASK] * (BLOCK - 1)]]))


class ZLab(Authors):
    def __init__(self, architecture="DFlashDraftModel", nested=(), **top):
        nested = {"mask_token_id": MASK, **dict(nested)}
        config = {**LAYERS, "num_target_layers": 6, "block_size": BLOCK, "dflash_config": nested, **top}
        built = getattr(zlab, architecture)(transformers.Qwen3Config(**config))
        self.prepare(built, {**config, "model_type": "qwen3", "architectures": [architecture]})

    def tensors(self):
        return {name.replace("codebook.weight", "codebook"): x for name, x in super().tensors().items()}

    def logits(self, text, path):
        built = self.built
        streams = TARGET(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        hidden = built(
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            noise_embedding=_block(text) * self.config["dflash_config"].get("input_embedding_scale", 1),
            target_hidden=zlab.extract_context_feature(streams, built.target_layer_ids),
        )[:, None, 1 + len(path)]
        logits = built.compute_logits(hidden, TARGET.lm_head)
        if selector := getattr(built, "candidate_selector", None):
            previous = torch.tensor([(text + path)[-1]])
            with mock.patch.object(zlab, "_sampling_probs", wraps=zlab._sampling_probs) as spy:
                _, candidates, _ = selector.select(hidden, logits, previous, temperature=1.0)
            logits = logits.scatter(-1, candidates, spy.call_args.args[0])
        return logits[0, 0]


class DSpark(Authors):
    """SpecForge trains row i on the token after position i."""

    def __init__(self, deepspec=False):
        own = {
            "mask_token_id": MASK,
            "target_layer_ids": [0, 3],
            "markov_rank": 6,
            "enable_confidence_head": True,
        }
        config = {**LAYERS, "num_target_layers": 6, "block_size": BLOCK}
        built = specforge.DSparkDraftModel(transformers.Qwen3Config(**config, dflash_config=own))
        layout = {**own, "architectures": ["Qwen3DSparkModel"]}
        layout = layout if deepspec else {"dflash_config": own, "architectures": ["DSparkDraftModel"]}
        self.prepare(built, {**config, "model_type": "qwen3", **layout})

    def logits(self, text, path):
        hidden = self.built(
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            noise_embedding=_block(text),
            target_hidden=features(text, [1, 4]),
        )[:, None, len(path)]
        previous = torch.tensor([(text + path)[-1:]])
        return self.built.apply_logits_head(
            TARGET.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden
        )[0, 0]


def _speculator(kind, layers, **own):
    layers._attn_implementation = "eager"
    config = getattr(speculators, f"{kind}SpeculatorConfig")(transformer_layer_config=layers, **own)
    return getattr(speculators, f"{kind}DraftModel")(config), json.loads(config.to_json_string())


class SpeculatorsDFlash(Authors):
    unsaved = ("embed_tokens.weight",)

    def __init__(self, **own):
        own |= {"aux_hidden_state_layer_ids": [1, 4], "mask_token_id": MASK, "block_size": BLOCK}
        layers = transformers.Qwen3Config(**LAYERS, **SLIDING)
        self.prepare(*_speculator("DFlash", layers, draft_vocab_size=len(KEPT), **own))

    def logits(self, text, path):
        # Its forward pass is for training: it drafts from an anchor inside a longer text.
        padded, anchor = [*text, *[0] * BLOCK], torch.tensor([len(text) - 1])
        taps, zeros = features([*padded, 0], [1, 4]), torch.zeros(1, len(padded), dtype=torch.long)
        with mock.patch("speculators.models.dflash.core.select_anchors", return_value=(anchor, anchor >= 0)):
            _, logits, *_ = self.built._backbone_forward(
                taps, torch.tensor([padded]), zeros + 1, taps[..., :32], zeros, max_anchors=1
            )
        return self.widened(logits[0, len(path) + (not self.built.config.sample_from_anchor)])


class Eagle(Authors):
    """Feeds each drafted token back as one more position of a causal pass."""

    def logits(self, text, path):
        hidden = self.project(features(text, self.taps))
        for size in range(len(text), len(text + path) + 1):
            embedded = self.built.embed_tokens(torch.tensor([(text + path)[1:size]]))
            output = self.layer(embedded, hidden, causal(size - 1, self.window), torch.arange(size - 1)[None])
            hidden = torch.cat([hidden, self.feed_back(output[:, -1:])], 1)
        return self.widened(self.head(output[0, -1]))


class SpecForgeEagle(Eagle):
    """`norm_output` has its meaning in vLLM and SGLang. SpecForge 0.2.0 had a bug there, since fixed."""

    def __init__(self, original=False, window=None, **own):
        config = {**LAYERS, "num_hidden_layers": 1, "draft_vocab_size": len(KEPT), **own}
        built = specforge.LlamaForCausalLMEagle3(transformers.LlamaConfig(**config | {"norm_output": True}))
        self.original, self.window, self.taps = original, window, [2, 3, 3] if original else [1, 3, 5]
        self.unsaved = ("embed_tokens.weight",) if original else ()
        layout = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}}
        layout["architectures"] = ["LlamaForCausalLMEagle3"]
        self.prepare(
            built,
            {
                **config,
                "model_type": "llama",
                **({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 40} if original else layout),
            },
        )
        self.project, self.head, self.feed_back = (
            built.project_hidden_states,
            built.compute_logits,
            built.norm if own.get("norm_output") else lambda x: x,
        )

    def layer(self, embedded, hidden, mask, positions):
        return self.built.backbone(embedded, hidden, [[], []], mask, positions)

    def save(self, folder):
        super().save(folder)
        if self.original:
            (folder / "model.safetensors").unlink()
            torch.save(self.tensors(), folder / "pytorch_model.bin")
        return folder


class SpeculatorsEagle(Eagle):
    taps = (1, 3, 5)

    def __init__(self, family, **own):
        layers = transformers.AutoConfig.for_model(family, **{**LAYERS, "num_hidden_layers": 1})
        own |= {"draft_vocab_size": len(KEPT), "eagle_aux_hidden_state_layer_ids": list(self.taps)}
        self.prepare(*_speculator("Eagle3", layers, **own))
        self.feed_back = self.built.norm if own.get("norm_output") else lambda x: x

    def project(self, taps):
        return self.built.fc(self.built.input_norm(taps) if self.built.input_norm else taps)

    def layer(self, embedded, hidden, mask, positions):
        pairs = torch.cat([embedded, hidden], -1)
        waves = self.built.rotary_emb(pairs, positions)
        return self.built.layers[0](
            pairs, attention_mask=mask, position_ids=positions, position_embeddings=waves
        )

    def head(self, output):
        return self.built.lm_head(self.built.norm(output))


class Pard(Authors):
    """A model of transformers. The input of PARD-2 follows its paper, since its code is not a package."""

    def __init__(self, second=False, window=None):
        built, own = tiny.model("qwen3", seed=3, hidden_size=24), {"pard_token": MASK, "spd_type": "pard"}
        self.window, self.projection = window, None
        if second:
            own |= {
                "pard2": True,
                "pard2_scale": 0.3,
                "pard2_target_dim": 64,
                "pard2_target_layers": [-1, -4],
            }
            self.projection = tiny.randomise(torch.nn.Linear(64, 24, bias=False), seed=4)
        self.prepare(built, {**built.config.to_dict(), **own})

    def save(self, folder):
        tiny.tokenizer().save_pretrained(folder)
        if self.projection:
            torch.save({"target_proj.weight": self.projection.weight}, folder / "warp_model.bin")
        return super().save(folder)

    def logits(self, text, path):
        embedded = self.built.model.embed_tokens(torch.tensor([text + [MASK] * len(path)]))
        if self.projection:
            before = np.minimum(np.arange(len(text + path) - 1), len(text) - 2)
            embedded[:, 1:] += 0.3 * self.projection(features(text, [-1, -4]))[:, before]
        return self.built(
            inputs_embeds=embedded, attention_mask=causal(len(text + path), self.window)
        ).logits[0, -1]


SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 8}
SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 5.0}
DRAFTERS = {
    "dflash": lambda: ZLab(**SLIDING),
    "dflash2": lambda: ZLab(
        "DFlash2DraftModel", {**SECOND, **SCALED, "target_layer_ids": [4, 0, 2]}, is_causal=False, **SLIDING
    ),
    "dflash-speculators": SpeculatorsDFlash,
    "dflash-speculators-shifted": lambda: SpeculatorsDFlash(
        sample_from_anchor=True, sliding_window_non_causal=True
    ),
    "dspark": DSpark,
    "dspark-deepspec": lambda: DSpark(deepspec=True),
    "eagle3-original": lambda: SpecForgeEagle(original=True, window=7, norm_output=False),
    "eagle3-specforge": lambda: SpecForgeEagle(fc_norm=True, norm_output=True),
    "eagle3-speculators": lambda: SpeculatorsEagle(
        "qwen3", norm_before_residual=True, norm_output=True, norm_before_fc=True
    ),
    "eagle3-speculators-llama": lambda: SpeculatorsEagle("llama"),
    "pard": lambda: Pard(window=7),
    "pard2": lambda: Pard(second=True),
}
