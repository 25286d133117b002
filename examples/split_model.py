"""A GPT-2 or Llama model, cut into parts that each run a batch of sequences in one pass.

The batch's tokens are packed into one matrix with no padding, whole prompts beside single tokens,
so each weight is read once for all of them. Only attention runs for each sequence, on its own
cache. The demo, the server and the benchmarks share this code, which uses neither Ray nor a graph.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import disable_progress_bar

# What each family calls its list of layers and its final norm.
FAMILIES = {"gpt2": ("h", "ln_f"), "llama": ("layers", "norm")}
#: A layer also attends and normalizes, so it takes longer for each parameter than the head does.
LAYER_OVERHEAD = 1.25


@dataclass
class Cache:
    """The keys and values of one sequence, for the layers of one part."""

    #: The sequence's length when it is complete. Room for all of it is allocated at once.
    capacity: int
    #: How many tokens have passed through.
    length: int = 0
    layers: dict[int, tuple[torch.Tensor, ...]] = field(default_factory=dict)

    def extend(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Returns the layer's keys and values so far."""
        _, heads, count, width = key.shape
        if layer not in self.layers:
            self.layers[layer] = torch.empty(2, 1, heads, self.capacity, width).unbind()
        keys, values = self.layers[layer]
        keys.narrow(2, self.length, count).copy_(key)
        values.narrow(2, self.length, count).copy_(value)
        return [each.narrow(2, 0, self.length + count) for each in (keys, values)]


def attend(
    layer: Any, *tensors: Any, scaling: float, caches: list[Cache], counts: list[int], **_: Any
) -> tuple[torch.Tensor, None]:
    """transformers calls this in place of its own attention. Tensors are (1, heads, tokens, n)."""
    queries, keys, values = (each.split(counts, 2) for each in tensors[:3])
    outputs = [
        scaled_dot_product_attention(
            query,
            *cache.extend(layer.layer_idx, key, value),
            is_causal=cache.length == 0,  # after the prompt comes one token, which sees all
            scale=scaling,
            enable_gqa=True,
        )
        for cache, query, key, value in zip(caches, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs, 2).transpose(1, 2), None


AttentionInterface.register("packed", attend)


class BlockedLinear(torch.nn.Module):
    """Keeps its weight in oneDNN's blocked layout. A plain layer rearranges its weight in every
    call, which for a small batch can take as long as the product."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous())
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def optimize(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, torch.nn.Linear):
        return BlockedLinear(module.weight, module.bias)
    if isinstance(module, Conv1D):
        return BlockedLinear(module.weight.T, module.bias)
    if isinstance(module, NewGELUActivation):
        return torch.nn.GELU("tanh")  # the same function, in one operation
    for name, child in module.named_children():
        setattr(module, name, optimize(child))
    return module


def cost(module: torch.nn.Module) -> int:
    """A pass reads every parameter once."""
    return sum(parameter.numel() for parameter in module.parameters())


def share(layer_costs: list[float], head_cost: float, rank: int, parts: int) -> slice:
    """The layers of part `rank`. The last part also has the head, so it gets fewer, or none."""
    before = [0, *accumulate(layer_costs)]

    def cut(part: int) -> int:
        ideal = (before[-1] + head_cost) * part / parts
        # The first part keeps a layer, since it embeds the tokens.
        return part and min(range(1, len(before)), key=lambda layer: abs(before[layer] - ideal))

    return slice(cut(rank), cut(rank + 1))


class Part:
    """Part `rank` of a model that is cut into `parts` parts. It computes in float32."""

    def __init__(self, name: str, rank: int, parts: int, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        model = load(name, attn_implementation="packed")
        layers_name, norm_name = FAMILIES[model.config.model_type]
        self.first, self.last = rank == 0, rank == parts - 1
        eos = model.generation_config.eos_token_id
        self.stop_tokens: list[int] = [eos] if isinstance(eos, int) else eos or []

        body = model.base_model
        head = torch.nn.Sequential(getattr(body, norm_name), model.get_output_embeddings())
        setattr(body, norm_name, torch.nn.Identity())
        layers = getattr(body, layers_name)
        costs = [LAYER_OVERHEAD * cost(layer) for layer in layers]
        layers = layers[share(costs, cost(head), rank, parts)]
        setattr(body, layers_name, layers)
        if not self.first:
            body.set_input_embeddings(None)
            if hasattr(body, "wpe"):  # GPT-2 would add its position embeddings again
                zeros = torch.zeros(model.config.n_positions, 1)
                body.wpe = torch.nn.Embedding.from_pretrained(zeros)
        self.body = optimize(body) if layers else None
        self.head = optimize(head) if self.last else None

    @torch.inference_mode()
    def run(self, inputs: list[Any], caches: list[Cache]) -> list[Any]:
        """Advances each sequence by its whole prompt, or by one token after that. The first part
        takes lists of tokens, and the last gives each sequence's next token, chosen greedily, in a
        list. Between parts go hidden states."""
        counts = [len(each) for each in inputs]
        if self.first:
            name, packed = "input_ids", torch.tensor([[token for each in inputs for token in each]])
        else:
            name, packed = "inputs_embeds", torch.cat(inputs)[None]
        if self.body is not None:
            pairs = zip(caches, counts, strict=True)
            positions = [cache.length + offset for cache, count in pairs for offset in range(count)]
            packed = self.body(
                **{name: packed},
                position_ids=torch.tensor([positions]),
                use_cache=False,
                caches=caches,
                counts=counts,
            ).last_hidden_state
        for cache, count in zip(caches, counts, strict=True):
            cache.length += count
        if self.head is None:
            # Copies, because Ray would pickle the whole batch with each view of it.
            return [each.clone() for each in packed[0].split(counts)]
        logits = self.head(packed[0, [end - 1 for end in accumulate(counts)]])
        return logits.numpy().argmax(1, keepdims=True).tolist()  # several times as fast as torch's

    def is_complete(self, token: int, cache: Cache) -> bool:
        """Whether `token`, which the last part has just chosen, ends its sequence."""
        return token in self.stop_tokens or cache.length + 1 == cache.capacity


def load(name: str, **options: Any) -> Any:
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


class Tokenizer:
    """Raises OSError or ValueError for a model that `Part` cannot run."""

    def __init__(self, name: str) -> None:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in FAMILIES:
            raise ValueError(f"its type is {config.model_type}; supported: {', '.join(FAMILIES)}")
        if config.num_hidden_layers < 2:
            raise ValueError("it needs at least two layers to be split")
        self.context = config.max_position_embeddings
        self.inner = AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def encode(self, prompt: str, new_tokens: int) -> list[int]:
        """Raises ValueError if the model cannot continue the prompt by so many tokens."""
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ValueError("the prompt is not valid text")
        if not prompt or not (tokens := self.inner.encode(prompt, verbose=False)):
            raise ValueError("the prompt must not be empty")
        if len(tokens) + new_tokens > self.context:
            raise ValueError(
                f"the request needs {len(tokens)} + {new_tokens} tokens, "
                f"and the context length is {self.context}"
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens, skip_special_tokens=True)


@torch.inference_mode()
def is_greedy(model: Any, prompt: list[int], tokens: list[int]) -> bool:
    """Whether the unchanged model from `load` finds each token the likeliest after those before
    it. Sums in another order round differently, so either token of a near tie will do."""
    logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    chosen = logits[range(len(tokens)), tokens]
    return bool((logits.amax(1) - chosen).max() < 1e-3)
