"""Qwen checkpoints in the layouts that transformers does not write by itself."""

import shutil

import safetensors.torch
import torch
import transformers
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as modeling

from tests.support import tiny

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}


class Mtp(torch.nn.Module):
    """The head, from a layer and norms of transformers."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.layers = torch.nn.ModuleList([modeling.Qwen3_5MoeDecoderLayer(config, layer_idx=1)])
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self, name, modeling.Qwen3_5MoeRMSNorm(size, config.rms_norm_eps))

    def forward(self, embedded, hidden, rotary):
        stream = self.fc(
            torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        )
        size = stream.shape[1]
        waves = rotary(stream, torch.arange(size).expand(3, 1, size))
        mask = torch.full((1, 1, size, size), -torch.inf).triu(1)
        return self.norm(self.layers[0](stream, position_embeddings=waves, attention_mask=mask))


class Published:
    def __init__(self, folder):
        text = tiny.config("qwen3_5_moe_text", mtp_num_hidden_layers=1).to_dict()
        config = transformers.Qwen3_5MoeConfig(
            text_config=text, vision_config={**VISION, "out_hidden_size": 32}
        )
        self.built = tiny.randomise(transformers.Qwen3_5MoeForConditionalGeneration(config), seed=0)
        self.head = tiny.randomise(Mtp(self.built.config.text_config), seed=5)
        self.folder = tiny.save(self.built, folder, save_original_format=False)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        tensors |= {f"mtp.{name}": x for name, x in self.head.state_dict().items()}
        safetensors.torch.save_file(
            {name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors"
        )

    def logits(self, text, path):
        """The head's, after a text and a drafted path."""
        body = self.built.model.language_model
        hidden = body(torch.tensor([text[:-1]])).last_hidden_state
        for size in range(len(text), len(text + path) + 1):
            output = self.head(
                body.embed_tokens(torch.tensor([(text + path)[1:size]])), hidden, body.rotary_emb
            )
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self.built.lm_head(output[0, -1])


def round_to_fp8(folder, scratch, block=(16, 16)):
    """Quantises a saved model in place, and returns the model that has its dequantised weights."""
    stored, widened = {}, safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in widened.items():
        stored[name] = weight.clone()
        if "_proj" in name and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            blocks = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            scales = 0.004 + 0.02 * torch.rand(blocks, generator=torch.Generator().manual_seed(len(stored)))
            spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            widened[name] = stored[name].float() * spread
    shutil.copytree(folder, scratch)
    safetensors.torch.save_file(widened, scratch / "model.safetensors", {"format": "pt"})
    built = transformers.AutoModelForCausalLM.from_pretrained(scratch)
    safetensors.torch.save_file(stored, scratch / "rounded")
    (scratch / "rounded").replace(folder / "model.safetensors")
    tiny.edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block}
    )
    return built
