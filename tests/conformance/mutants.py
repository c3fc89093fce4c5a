"""Samplers with one subtle fault each, and the conformance test that must catch it."""

import math
from dataclasses import replace

import torch

from tokendraw import SampleResult, Status
from tokendraw.backends.portable import PortableSampler
from tokendraw.backends.reference import contract
from tokendraw.interface import noise

MUTANTS = []


def caught_by(test, **arguments):
    def enlist(sampler):
        MUTANTS.append((sampler, test, arguments))
        return sampler

    return enlist


def with_settings(chunk, **changes):
    return replace(chunk, settings=chunk.settings._replace(**changes))


class Sound(PortableSampler):
    """A right sampler, cut into steps that are small enough to break one at a time."""

    margin = 1 - 2**-20
    mass_dtype = torch.float64

    def truncate(self, logits, chunk):
        levels, order = contract.ranked_levels(logits, chunk.settings)
        kept = self.min_p(levels, chunk.settings) & self.top_k(levels, chunk.settings)
        kept &= self.top_p(levels, kept, chunk.settings)
        kept[:, 0] = True
        return logits.masked_fill(~kept.scatter(1, order, kept), -math.inf)

    def min_p(self, levels, settings):
        return levels >= settings.min_p.double().log()

    def top_k(self, levels, settings):
        return torch.arange(levels.shape[1]) < settings.top_k

    def top_p(self, levels, kept, settings):
        mass = (levels.exp() * kept).to(self.mass_dtype)
        ahead = (mass.cumsum(1) - mass) / mass.sum(1, keepdim=True)
        return (ahead < settings.top_p.double() * self.margin) | (settings.top_p == 1)

    def noise(self, chunk):
        rows = chunk.settings
        k0, k1, k2, k3 = noise.noise_keys(
            rows.seed_low, rows.seed_high, rows.step, rows.sample_index
        )
        token = self.token_ids()
        group, lane = token // 64, token % 64
        floor = self.exponential(noise.mix(2 * group, k2, k3)) / 64
        leads = noise.mix(2 * group + 1, k2, k3) >> 26 == lane
        return floor + self.exponential(noise.mix(token, k0, k1)).masked_fill(leads, 0)

    def token_ids(self):
        return torch.arange(self.config.vocab_size)

    def exponential(self, word):
        return noise.exponential(word, torch.float32)


@caught_by("top_k_keeps_exactly_the_first_k", k=1025)
class TopKKeepsOneMore(Sound):
    def top_k(self, levels, settings):
        return torch.arange(levels.shape[1]) <= settings.top_k


@caught_by("top_k_keeps_exactly_the_first_k", k=1025)
class TopKCappedAt1024(Sound):
    def top_k(self, levels, settings):
        return torch.arange(levels.shape[1]) < settings.top_k.clamp(max=1024)


@caught_by("top_k_keeps_the_lower_ids_among_equal_logits")
class TopKKeepsTies(Sound):
    def top_k(self, levels, settings):
        return levels >= levels.gather(1, settings.top_k.long() - 1)


@caught_by("top_p_sums_the_mass_in_float32_or_wider", kept=1500)
class TopPSummedInBfloat16(Sound):
    mass_dtype = torch.bfloat16


@caught_by("top_p_drops_a_token_whose_mass_ahead_equals_the_limit")
class TopPHasNoMargin(Sound):
    margin = 1.0


@caught_by("top_p_renormalises_what_top_k_leaves")
class TopPIgnoresTopK(Sound):
    def top_p(self, levels, kept, settings):
        return super().top_p(levels, True, settings)


@caught_by("top_p_of_one_is_off")
class TopPOfOneCutsTheTail(Sound):
    def top_p(self, levels, kept, settings):
        return super().top_p(levels, kept, settings._replace(top_p=settings.top_p - 2**-24))


@caught_by("min_p_is_relative_to_the_likeliest_token")
class MinPIsAbsolute(Sound):
    def min_p(self, levels, settings):
        return levels.softmax(1) >= settings.min_p


@caught_by("min_p_follows_temperature")
class MinPBeforeTemperature(Sound):
    def min_p(self, levels, settings):
        return super().min_p(levels * settings.temperature, settings)


@caught_by("a_token_is_the_same_alone_batched_shuffled_and_padded")
class NoiseKeyedByRow(Sound):
    def noise(self, chunk):
        row = torch.arange(chunk.rows.start, chunk.rows.stop)[:, None]
        return super().noise(with_settings(chunk, seed_high=chunk.settings.seed_high + row))


@caught_by("rounding_does_not_depend_on_the_batch")
class RoundsDifferentlyAlone(Sound):
    def truncate(self, logits, chunk):
        self.mass_dtype = torch.float32 if len(logits) == 1 else torch.float64
        return super().truncate(logits, chunk)


@caught_by("noise_is_precise_near_zero")
class UniformHas24Bits(Sound):
    def exponential(self, word):
        return super().exponential(word & ~0xFF | 0x80)


@caught_by("noise_is_finite_and_precise_at_the_highest_hash")
class HighestHashOverflows(Sound):
    def exponential(self, word):
        return -torch.log1p(-(word.float() + 0.5) / 2**32)


@caught_by("every_token_has_its_known_noise")
class NoiseInFloat16(Sound):
    def noise(self, chunk):
        return super().noise(chunk).half().float()


@caught_by("high_token_ids_have_their_known_noise")
class TokenIdsCutTo16Bits(Sound):
    def token_ids(self):
        return super().token_ids() % 2**16


@caught_by("all_64_bits_of_the_seed_count_and_no_value_is_special")
class SeedCutTo32Bits(Sound):
    def noise(self, chunk):
        return super().noise(with_settings(chunk, seed_high=chunk.settings.seed_high * 0))


@caught_by("all_31_bits_of_the_step_count")
class StepPassedAsFloat(Sound):
    def noise(self, chunk):
        return super().noise(with_settings(chunk, step=chunk.settings.step.float().long()))


@caught_by("neighbouring_draws_are_independent", vary="sample_index")
class SampleIndexLosesABit(Sound):
    def noise(self, chunk):
        return super().noise(with_settings(chunk, sample_index=chunk.settings.sample_index // 2))


@caught_by("rare_tokens_appear_at_their_rate")
class NoiseClampedAwayFromZero(Sound):
    def noise(self, chunk):
        return super().noise(chunk).clamp(min=1e-2)


@caught_by("a_seed_keeps_its_tokens", vocab_size=63)
class OtherNoiseOfTheSameLaw(Sound):
    def exponential(self, word):
        return super().exponential(word ^ noise.WORD)


@caught_by("greedy_takes_the_lowest_id_among_equal_logits")
class GreedyTakesTheLastTie(Sound):
    def pick(self, scores, chunk):
        return scores.shape[1] - 1 - scores.flip(1).argmax(1)


@caught_by("negative_zero_equals_zero")
class NegativeZeroIsLower(Sound):
    def load(self, logits, chunk):
        return logits.float().masked_fill((logits == 0) & logits.signbit(), -1e-30)


@caught_by("a_tiny_temperature_draws_among_the_tied_maxima", temperature=1e-8)
class TinyTemperatureIsGreedy(Sound):
    def sample(self, logits, batch, *, out=None):
        temperature = batch.temperature * (batch.temperature > 1e-5)
        return super().sample(logits, replace(batch, temperature=temperature), out=out)


@caught_by("plus_infinity_is_read_as_zero_and_the_rest_as_minus_infinity")
class InfinityClamped(Sound):
    def load(self, logits, chunk):
        return logits.float().clamp(max=torch.finfo().max)


@caught_by("a_nan_is_found_wherever_it_is")
class NanMissedInTheLastGroup(Sound):
    def load(self, logits, chunk):
        last = self.token_ids() >= self.config.vocab_size // 64 * 64
        return logits.float().masked_fill(logits.isnan() & last, -math.inf)


@caught_by("a_row_with_no_token_left_is_empty")
class EmptyRowPassesAsOk(Sound):
    def sample(self, logits, batch, *, out=None):
        out = super().sample(logits, batch, out=out)
        out.status[out.status == Status.EMPTY] = Status.OK
        return out


@caught_by("a_bad_value_on_the_device_makes_its_row_invalid", name="top_p")
class BadTopPClamped(Sound):
    def sample(self, logits, batch, *, out=None):
        return super().sample(logits, replace(batch, top_p=batch.top_p.clamp(0, 1)), out=out)


@caught_by("padding_columns_are_never_drawn_or_counted")
class PaddingDrawn(Sound):
    def sample(self, logits, batch, *, out=None):
        wide = Sound(self.device, replace(self.config, vocab_size=logits.shape[1]))
        return wide.sample(logits, batch, out=out)


@caught_by("any_strides_give_the_same_tokens", layout="every other column")
class ColumnStrideIgnored(Sound):
    def load(self, logits, chunk):
        return logits.as_strided(logits.shape, (logits.stride(0), 1)).float()


@caught_by("arithmetic_is_float32_or_wider_whatever_the_dtype", dtype=torch.bfloat16)
class LevelsInTheLogitsDtype(Sound):
    def load(self, logits, chunk):
        self.dtype = logits.dtype
        return logits.float()

    def min_p(self, levels, settings):
        return super().min_p(levels.to(self.dtype), settings)


@caught_by("the_logits_and_the_batch_are_left_unchanged")
class LogitsOverwritten(Sound):
    def load(self, logits, chunk):
        return logits.float().sub_(1)


@caught_by("no_later_call_overwrites_a_result")
class ResultReused(Sound):
    def sample(self, logits, batch, *, out=None):
        kept = vars(self).setdefault(f"out_{len(logits)}", SampleResult.empty(len(logits), "cpu"))
        return super().sample(logits, batch, out=out or kept)


@caught_by("a_reused_slot_behaves_as_in_a_fresh_table")
class SeedsCachedBySlot(Sound):
    def sample(self, logits, batch, *, out=None):
        seeds = vars(self).setdefault(f"seeds_{batch.seed.shape}", batch.seed.clone())
        return super().sample(logits, replace(batch, seed=seeds), out=out)


@caught_by("nothing_is_compiled_after_warmup")
class CompilesOnFirstUse(Sound):
    def load(self, logits, chunk):
        import numba

        if logits.stride(1) == 2 and not hasattr(self, "kernel"):
            self.kernel = numba.njit("int64(int64)")(lambda stride: stride)
        return super().load(logits, chunk)
