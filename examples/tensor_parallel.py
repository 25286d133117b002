"""Tensor-parallel text generation: every layer of GPT-2 split over Ray actors, as in Megatron-LM.

Each actor has some of the attention heads, with their KV cache, and a slice of each MLP. One
execution of the graph gives one token, with two allreduces in each layer. Decoding is greedy.
"""

import argparse
import sys
from typing import Any

import common  # before ray
import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tensorwire.dag import CompiledDAG, InputNode, MultiOutputNode, allreduce


def keep_outputs(layer: Any, columns: torch.Tensor) -> None:
    """GPT-2 stores a weight as [inputs, outputs]."""
    layer.weight.data, layer.bias.data = layer.weight[:, columns], layer.bias[columns]


def keep_inputs(layer: Any, rows: torch.Tensor) -> None:
    layer.weight.data = layer.weight[rows]


class Shard:
    """Part `rank` of a model cut into `size` parts. Embeddings and norms are on every part."""

    def __init__(self, name: str, rank: int, size: int, device: str) -> None:
        def mine(count: int) -> torch.Tensor:
            return torch.arange(count).tensor_split(size)[rank]

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.requires_grad_(False)
        self.config, self.rank, self.device = model.config, rank, device
        width = self.config.n_embd
        heads = torch.arange(width).view(self.config.n_head, -1)[mine(self.config.n_head)]
        features = heads.flatten()
        for block in model.transformer.h:
            keep_outputs(block.attn.c_attn, torch.cat([features + n * width for n in range(3)]))
            keep_inputs(block.attn.c_proj, features)
            neurons = mine(len(block.mlp.c_fc.bias))
            keep_outputs(block.mlp.c_fc, neurons)
            keep_inputs(block.mlp.c_proj, neurons)
        self.vocabulary = mine(self.config.vocab_size)
        self.head = model.lm_head.weight[self.vocabulary].to(device)
        self.body = model.transformer.to(device)
        #: [layer, keys or values, head, position, feature]
        shape = (self.config.n_layer, 2, len(heads), self.config.n_positions, heads.shape[1])
        self.cache = torch.zeros(shape, device=device)

    def embed(self, tokens: list[int], start: int) -> torch.Tensor:
        positions = torch.arange(start, start + len(tokens), device=self.device)
        return self.body.wte(torch.tensor(tokens, device=self.device)) + self.body.wpe(positions)

    def attention(self, layer: int, hidden: torch.Tensor, start: int) -> torch.Tensor:
        block, cache, end = self.body.h[layer], self.cache[layer], start + len(hidden)
        _, heads, _, head_size = cache.shape
        qkv = torch.addmm(block.attn.c_attn.bias, block.ln_1(hidden), block.attn.c_attn.weight)
        qkv = qkv.view(-1, 3, heads, head_size).permute(1, 2, 0, 3)
        cache[:, :, start:end] = qkv[1:]
        keys, values = cache[:, :, :end]
        is_visible = torch.ones(len(hidden), end, dtype=torch.bool, device=self.device).tril(start)
        attended = torch.nn.functional.scaled_dot_product_attention(
            qkv[0], keys, values, is_visible, scale=block.attn.scaling
        )
        return self._partial_sum(block.attn.c_proj, attended.transpose(0, 1).flatten(1), hidden)

    def mlp(self, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        block = self.body.h[layer]
        inner = torch.addmm(block.mlp.c_fc.bias, block.ln_2(hidden), block.mlp.c_fc.weight)
        return self._partial_sum(block.mlp.c_proj, block.mlp.act(inner), hidden)

    def _partial_sum(self, layer: Any, inner: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        """Only one shard adds the bias and the residual, so the sum is the next hidden state."""
        partial = inner @ layer.weight
        return partial + layer.bias + residual if self.rank == 0 else partial

    def best_token(self, hidden: torch.Tensor) -> tuple[float, int]:
        """The highest logit in this shard's part of the vocabulary, and its token."""
        logit, index = (self.head @ self.body.ln_f(hidden[-1])).max(0)
        return logit.item(), int(self.vocabulary[index.item()])


def compile_model(shards: list[Any], layers: int) -> CompiledDAG:
    with InputNode() as inp:
        tokens, start = inp[0], inp[1]
        hidden = [shard.embed.bind(tokens, start) for shard in shards]
        for layer in range(layers):
            pairs = zip(shards, hidden, strict=True)
            hidden = allreduce.bind([shard.attention.bind(layer, h, start) for shard, h in pairs])
            pairs = zip(shards, hidden, strict=True)
            hidden = allreduce.bind([shard.mlp.bind(layer, h) for shard, h in pairs])
        best = [shard.best_token.bind(h) for shard, h in zip(shards, hidden, strict=True)]
    return MultiOutputNode(best).experimental_compile()


def generate(name: str, prompt: list[int], limit: int, actors: int, gpus: int) -> list[int]:
    """The new tokens: `limit` of them, or up to the end of the text."""
    config = AutoConfig.from_pretrained(name)
    actor_class, device = common.place(Shard, actors, gpus)
    shards = [actor_class.remote(name, rank, actors, device) for rank in range(actors)]
    tokens, cached = list(prompt), 0
    with compile_model(shards, config.n_layer) as graph:
        common.report_transport(graph)
        for _ in range(limit):
            candidates = ray.get(graph.execute(tokens[cached:], cached))
            cached = len(tokens)
            tokens.append(max(candidates, key=lambda candidate: candidate[0])[1])
            if tokens[-1] == config.eos_token_id:
                break
    return tokens[len(prompt) :]


def generate_alone(name: str, prompt: list[int], limit: int) -> list[int]:
    """The same by transformers, in this process."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = torch.tensor([prompt])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=limit
    )
    return output[0, len(prompt) :].tolist()


def prepare(args: argparse.Namespace) -> tuple[Any, list[int]]:
    """The tokenizer and the encoded prompt. Raises ValueError if the model cannot run it."""
    config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    if config.model_type != "gpt2":
        raise ValueError(f"its type is {config.model_type}, and only gpt2 is supported")
    if args.actors > config.n_head:
        raise ValueError(f"it has {config.n_head} heads, too few for {args.actors} actors")
    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    args.prompt.encode()  # raises for bytes that were not valid text
    prompt = tokenizer.encode(args.prompt, verbose=False)
    if not prompt:
        raise ValueError("the prompt has no tokens")
    if len(prompt) + args.max_new_tokens > config.n_positions:
        raise ValueError(
            f"the text needs {len(prompt)} + {args.max_new_tokens} tokens, "
            f"and the context length is {config.n_positions}"
        )
    return tokenizer, prompt


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a GPT-2; a hub name or a folder")
    add("--prompt", default="The history of the city begins", help="the text to continue")
    add("--max-new-tokens", type=common.positive, default=32, help="(default: %(default)s)")
    add("--actors", type=common.positive, default=2, help="shards (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        tokenizer, prompt = prepare(args)
        # First, so that only one process downloads.
        expected = generate_alone(args.model, prompt, args.max_new_tokens)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"error: cannot run {args.model!r}: {reason}")
    tokens = generate(args.model, prompt, args.max_new_tokens, args.actors, common.start_ray())
    print(repr(tokenizer.decode(prompt + tokens)))  # repr spells out control characters
    if tokens != expected:
        sys.exit(f"error: a single process gave {tokenizer.decode(prompt + expected)!r}")
    print(f"All {len(tokens)} token(s) equal a single process's.")


if __name__ == "__main__":
    main()
