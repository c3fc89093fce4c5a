import pytest
import torch

import tokendraw
from tokendraw.backends.gaudi import SeededGenerator, random_sample, warmup_random_sample
from tokendraw.backends.gaudi.emulation import Emulation, Rule


def flat(rows, device="cpu"):
    return torch.full((rows, 200), 1 / 200, device=device)


def due(seeds, step):
    logits = torch.zeros(len(seeds), 200)
    return tokendraw.sample(logits, seed=seeds, step=step, backend="reference").tokens.tolist()


def seeded(count):
    return {row: SeededGenerator(row) for row in range(count)}


@pytest.mark.gaudi
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_repeat_a_generator_share_its_token_and_one_step(card, dtype):
    first, second = SeededGenerator(-7, step=5), SeededGenerator(8, step=5)
    probs = flat(40, card.device).to(dtype)
    with card.scope:
        tokens = random_sample(probs, {0: first, 1: second, 2: first, 3: first, 4: first})
    assert tokens[:5].tolist() == due([-7, 8, -7, -7, -7], 5)
    assert (first.step, second.step) == (6, 6)
    assert len(set(tokens[5:].tolist())) > 20


@pytest.mark.gaudi
def test_no_graph_is_built_after_warmup(card):
    probs = [flat(12, card.device) for _ in range(13)]
    with card.scope:
        warmup_random_sample(12, 200, card.device)
    graphs = card.graphs()
    for count in range(13):
        with card.scope:
            random_sample(probs[count], seeded(count))
    assert card.graphs() == graphs


def test_another_kind_of_generator_draws_its_own_row():
    tokens = random_sample(flat(2), {0: SeededGenerator(1), 1: torch.Generator().manual_seed(3)})
    noise = torch.empty(200).exponential_(generator=torch.Generator().manual_seed(3))
    assert tokens.tolist() == [*due([1], 0), noise.argmin()]


def test_a_callers_compiled_code_does_not_recompile_as_steps_advance():
    draw = torch.compile(lambda x, by_row: random_sample(x.softmax(1), by_row), backend="eager")
    generators, logits = seeded(3), torch.zeros(3, 200)
    assert draw(logits, generators).tolist() == due(range(3), 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens = [draw(logits, generators) for _ in range(2)]
    assert tokens[1].tolist() == due(range(3), 2)


@pytest.mark.parametrize("other", [{2: SeededGenerator(0)}, {-1: SeededGenerator(0)}, {1: 5}])
def test_a_refused_call_advances_nothing(other):
    generator = SeededGenerator(1)
    with pytest.raises(ValueError, match=r"row|generators"):
        random_sample(flat(2), {0: generator, **other})
    assert generator.step == 0


@pytest.mark.emulated
def test_with_no_seeded_row_only_the_stock_operations_run():
    probs = flat(4)
    with Emulation() as emulation:
        random_sample(probs, {})
    assert emulation.operations == {"empty_like": 1, "exponential": 1, "div": 1, "argmax": 1}


@pytest.mark.emulated
def test_operations_do_not_grow_with_the_seeded_rows_as_the_loops_do():
    def operations(generators):
        probs = flat(256)
        with Emulation("lazy", allow=[Rule.GENERATOR]) as emulation:
            random_sample(probs, generators)
        return emulation.operations

    assert operations(seeded(1)) == operations(seeded(100)) == operations(seeded(255))
    assert operations(seeded(100))["index_copy"] == operations(seeded(100))["exponential"] == 1
    assert operations({row: torch.Generator() for row in range(100)})["exponential"] == 101


@pytest.mark.emulated
def test_a_batch_of_256_has_nine_noise_graphs_and_other_batch_sizes_share_them():
    def noise_graphs():
        return sum(len(graph) > 100 for graph in emulation.graphs)

    probs, emulation = flat(256), Emulation("lazy")
    for count in [*range(1, 20), 32, 33, 64, 65, 128, 129, 200, 256]:
        with emulation:
            random_sample(probs, seeded(count))
    assert noise_graphs() == 9
    with emulation:
        random_sample(probs[:48], seeded(5))
    assert noise_graphs() == 9
