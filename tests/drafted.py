"""An MTP head made of transformers' layers, and a proposer that always asks its model."""

import copy

import torch
from safetensors.torch import load_file, save_file

from support import randomised


class Head(torch.nn.Module):
    """From transformers' own layers, under the names that checkpoints use."""

    def __init__(self, decoder):
        super().__init__()
        self.config, size = decoder.config, decoder.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(decoder.norm) for _ in range(3)
        )
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(decoder.layers[-1])])

    def states(self, model, hidden, following):
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([following])))
        x = self.fc(torch.cat((embedded, self.pre_fc_norm_hidden(hidden)), -1))
        rope = model.model.rotary_emb(x, torch.arange(len(following)).expand(3, 1, -1))
        causal = torch.full((len(following),) * 2, -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=causal))

    @torch.no_grad()
    def guesses(self, model, known, count):
        """Each greedy guess, and its logprob."""
        hidden, following = model.model(torch.tensor([known[:-1]])).last_hidden_state, known[1:]
        for _ in range(count):
            state = self.states(model, hidden, following)[:, -1:]
            logprob, token = model.lm_head(state)[0, 0].log_softmax(0).max(0)
            hidden, following = torch.cat((hidden, state), 1), [*following, int(token)]
            yield int(token), float(logprob)


def write_head(folder, decoder):
    head = randomised(Head(decoder))
    stored = load_file(folder / "model.safetensors") | {f"mtp.{k}": v for k, v in head.state_dict().items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return head


def always_draft(service, heard=None):
    """Whatever it costs, three tokens for each sequence that there are rows for."""
    drafter = service.loop._proposer.model

    def propose(wishes):
        proposals, most = {}, min(3, (service.plan.capacity.rows - len(wishes)) // max(1, len(wishes)))
        for found in drafter.sample_rounds(wishes, most) if most and wishes else ():
            for sequence, sampled in found.items():
                proposals.setdefault(sequence, []).append(sampled)
        if heard is not None:
            heard.extend((list(sequence.tokens), found) for sequence, found in proposals.items())
        return {sequence: [each.token for each in found] for sequence, found in proposals.items()}

    service.loop._proposer.propose = propose
