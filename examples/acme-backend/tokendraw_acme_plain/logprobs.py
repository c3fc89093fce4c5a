"""Logprobs start blank, and each row that asks for them fills in its own."""

import math


def write_logprobs(out, logits, temperature, drawn, requests):
    report = out.logprobs
    wanted, named = requests.read("logprobs")[:, 0], requests.read("logprob_token_ids")
    report.chosen[:], report.rank[:], report.top_ids[:] = math.nan, 0, -1
    report.top[:] = report.named[:] = -math.inf
    for row in (drawn & (wanted >= 0)).nonzero()[:, 0].tolist():
        values, order = logits[row].sort(descending=True, stable=True)
        levels = ((values - values[0]) / temperature[row]).masked_fill(values == values[0], 0)
        if temperature[row] == 0:
            levels[1:] = -math.inf
        logprobs, place = levels.log_softmax(0), order.argsort()
        own = place[out.tokens[row]]
        report.chosen[row], report.rank[row] = logprobs[own], own + 1
        listed = min(int(wanted[row]), int((levels > -math.inf).sum()))
        report.top_ids[row, :listed], report.top[row, :listed] = order[:listed], logprobs[:listed]
        real = (named[row] >= 0) & (named[row] < len(order))
        report.named[row, real] = logprobs[place[named[row, real]]].float()
