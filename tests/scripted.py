"""A tiny model whose replies are set out in advance."""

import torch

from tests import tiny


def writer(tokenizer, replies, architecture="llama"):
    """After a prompt that has one of the keys of `replies`, its likeliest tokens spell that key's reply and stop."""
    model = tiny.model(architecture)
    generate, model.prompts = model.generate, []

    def scripted(tokens, **options):
        prompts = [tokenizer.decode(row[mask > 0]) for row, mask in zip(tokens, options["attention_mask"], strict=True)]
        model.prompts += prompts
        texts = [replies[max(replies, key=prompt.rfind)] for prompt in prompts]
        scripts = [[*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in texts]

        def follow(so_far, scores):
            step = so_far.shape[1] - tokens.shape[1]
            chosen = torch.tensor([[script[min(step, len(script) - 1)]] for script in scripts])
            return scores.scatter(1, chosen, 1e4)

        return generate(tokens, logits_processor=[follow], **options)

    model.generate = scripted
    return model
