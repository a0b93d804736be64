"""FLARE as the paper states it (Greidi and Cohen, arXiv 2312.13795), with no thought for speed."""

import copy

import torch


def plain_round(model, residuals, batches, loss, optimizer, k, *, R, tau, c, p):
    """Round k. `residuals[i]` is device i's a, tensor by tensor; `batches[i]` its E batches."""
    g = [parameter.detach().clone() for parameter in model.parameters()]
    updates = []
    for a, steps in zip(residuals, batches, strict=True):
        # 1. From w = g, take E steps, the first p of them with the pull.
        local = copy.deepcopy(model)
        w = list(local.parameters())
        descent = optimizer(local)
        m = [a_t.abs() > a_t.abs().median() for a_t in a]
        for step, batch in enumerate(steps):
            objective = loss(local, batch)
            if step < p:
                for w_t, g_t, a_t, m_t in zip(w, g, a, m, strict=True):
                    objective = objective + tau / c**k * (m_t * (w_t - (g_t + a_t)).abs()).sum()
            descent.zero_grad()
            objective.backward()
            descent.step()
        # 2. Add the change to the residual.
        for w_t, g_t, a_t in zip(w, g, a, strict=True):
            a_t += w_t.detach() - g_t
        # 3. Send the largest entries of each tensor, and zero them.
        updates.append([take_largest(a_t, round(R * a_t.numel()) + 1) for a_t in a])
    # 4. The server adds the mean of the updates.
    with torch.no_grad():
        for parameter, sent in zip(model.parameters(), zip(*updates, strict=True), strict=True):
            parameter += torch.stack(sent).mean(0)


def take_largest(a, count):
    flat, sent = a.view(-1), torch.zeros(a.numel())
    where = flat.abs().topk(min(count, a.numel())).indices
    sent[where] = flat[where]
    flat[where] = 0
    return sent.view(a.shape)
