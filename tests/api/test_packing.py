import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import NamedSharding, PartitionSpec

from jlogp import next_token_labels, reset_position_ids, segment_ids_from_positions, sum_per_segment, token_logprobs

pytestmark = pytest.mark.quick_compile


def test_labels_stop_at_a_packed_boundary():
    labels = next_token_labels([10, 11, 12, 20, 21], segment_ids=[1, 1, 1, 2, 2])
    assert labels.tolist() == [11, 12, -100, 21, -100]


def test_mask_is_shifted_with_the_labels():
    assert next_token_labels([10, 11, 12, 13], mask=[0, 0, 1, 0]).tolist() == [-100, 12, -100, -100]


def test_unsigned_tokens_and_an_attention_mask_as_segments():
    labels = next_token_labels(np.uint8([0, 0, 200, 201, 0]), segment_ids=np.bool_([0, 0, 1, 1, 0]))
    assert labels.tolist() == [-100, -100, 201, -100, -100]


def test_positions_restart():
    assert reset_position_ids([1, 1, 1, 2, 2, 0]).tolist() == [0, 1, 2, 0, 1, 0]


@settings(max_examples=50)
@given(arrays(np.int32, (2, 8), elements=st.integers(0, 3)), arrays(bool, (2, 8)))
def test_against_python_loops(segments, mask):
    tokens = np.arange(16).reshape(2, 8)
    labels, positions, sums = np.full((2, 8), -100), np.zeros((2, 8), int), np.zeros((2, 3))
    for (b, t), segment in np.ndenumerate(segments):
        if segment:
            sums[b, segment - 1] += tokens[b, t]
        if segment and t and segment == segments[b, t - 1]:
            positions[b, t] = positions[b, t - 1] + 1
            labels[b, t - 1] = tokens[b, t] if mask[b, t] else -100
    np.testing.assert_array_equal(next_token_labels(tokens, mask=mask, segment_ids=segments), labels)
    np.testing.assert_array_equal(reset_position_ids(segments), positions)
    np.testing.assert_array_equal(sum_per_segment(tokens, segments, 3), sums)
    np.testing.assert_array_equal(sum_per_segment(tokens, 4 * segments, 12)[:, 3::4], sums)
    for padding in (-1, 3):
        from_zero, options = np.where(segments, segments - 1, padding), {"padding_id": padding}
        np.testing.assert_array_equal(next_token_labels(tokens, mask=mask, segment_ids=from_zero, **options), labels)
        np.testing.assert_array_equal(reset_position_ids(from_zero, **options), positions)
        np.testing.assert_array_equal(sum_per_segment(tokens, from_zero, 5, **options)[:, :3], sums)


@settings(max_examples=50)
@given(arrays(np.int32, (2, 8), elements=st.integers(-1, 4)), arrays(bool, (2, 8)))
def test_segments_from_positions_against_a_python_loop(positions, mask):
    expected = np.zeros((2, 8), int)
    for b in range(2):
        segment, previous = 0, np.inf
        for t in np.flatnonzero(mask[b] & (positions[b] >= 0)):
            segment, previous = segment + (positions[b, t] <= previous), positions[b, t]
            expected[b, t] = segment
    np.testing.assert_array_equal(segment_ids_from_positions(positions, mask=mask), expected)
    np.testing.assert_array_equal(segment_ids_from_positions(positions, mask=mask, padding_id=-1), expected - 1)


def test_traced_segments_with_another_padding_id_end_in_nan():
    @jax.jit
    def run(ids):
        logprobs = token_logprobs(jnp.zeros((2, 6, 4)), next_token_labels(ids * 0, segment_ids=ids), mask=ids > 0)
        return logprobs.sum(-1), sum_per_segment(ids, ids, 2).sum(-1), reset_position_ids(ids)

    loss, sums, positions = run(np.array([[0, 0, 0, 1, 1, -1], [1, 1, 2, 2, 0, 0]]))
    np.testing.assert_allclose([loss, sums], [[np.nan, -2 * np.log(4)], [np.nan, 6]], rtol=1e-6)
    assert positions.tolist() == [[2**31 - 1] * 6, [0, 1, 0, 1, 0, 0]]


def test_a_padding_id_does_not_wrap_round_in_a_narrow_type():
    assert reset_position_ids(np.uint8([0, 0, 255, 255]), padding_id=-1).tolist() == [0, 1, 0, 1]
    assert reset_position_ids(np.uint32([0, 0]), padding_id=-1).tolist() == [0, 1]


@pytest.mark.parametrize("count", [1, 20])
def test_sums_are_f32_and_skip_nan_padding(count):
    values = jnp.array([jnp.nan] + [1.0] * 301, jnp.bfloat16)
    total, grad = jax.value_and_grad(lambda v: sum_per_segment(v, np.array([0] + [1] * 301), count)[0])(values)
    assert total == 301  # bf16 cannot hold it
    assert grad.tolist() == [0] + [1] * 301


def test_a_segment_past_the_count_is_never_dropped_silently():
    values, segments = np.ones((2, 3)), np.array([[1, 2, 3], [1, 1, 2]])
    with pytest.raises(ValueError, match="hold 3, but num_segments is 2"):
        sum_per_segment(values, segments, 2)
    sums = jax.jit(sum_per_segment, static_argnums=2)(values, segments, 2)
    np.testing.assert_array_equal(sums, [[np.nan, np.nan], [2, 1]])


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_axes(shape):
    ids = np.zeros(shape, int)
    assert next_token_labels(ids, mask=ids, segment_ids=ids).shape == reset_position_ids(ids).shape == shape
    assert sum_per_segment(ids, ids, 3).shape == (shape[0], 3)
    assert segment_ids_from_positions(ids).shape == shape


@pytest.mark.parametrize("spec", [("data", None), ("data", "time")])
def test_rows_sharded_over_explicit_axes(spec):
    plain = np.array([[0, 1, 1, 2], [1, 1, 1, 0]])
    sharded = jax.device_put(plain, NamedSharding(jax.make_mesh((2, 2), ("data", "time")), PartitionSpec(*spec)))

    def everything(ids):
        labels, segments = next_token_labels(ids, mask=ids, segment_ids=ids), segment_ids_from_positions(ids, mask=ids)
        return labels, segments, reset_position_ids(ids), sum_per_segment(ids, ids, 9)

    jax.tree.map(np.testing.assert_array_equal, everything(sharded), everything(plain))
    jax.tree.map(np.testing.assert_array_equal, jax.vmap(everything)(sharded), everything(plain))
    assert everything(sharded)[0].sharding == sharded.sharding


@pytest.mark.parametrize("tokens", [np.array([1, 2**32 + 5]), jnp.array([1, 2**31 + 5], jnp.uint32)])
def test_a_huge_token_stays_a_bad_label(tokens):
    assert next_token_labels(tokens).tolist() == [2**31 - 1, -100]


@pytest.mark.parametrize("ids", [[0, 0, 1, -1], [1, 1, 2**32 + 1, 0]])
def test_segments_numbered_in_another_way_are_refused(ids):
    for call in (reset_position_ids, lambda x: next_token_labels(x, segment_ids=x), lambda x: sum_per_segment(x, x, 2)):
        with pytest.raises(ValueError, match="segment_ids hold"):
            call(ids)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"mask has shape \(2,\), but must have shape \(3,\)"):
        next_token_labels([1, 2, 3], mask=[1, 1])
    with pytest.raises(TypeError, match="tokens must be integers"):
        next_token_labels([1.5, 2.0])
    with pytest.raises(ValueError, match="time axis"):
        reset_position_ids(1)
    with pytest.raises(TypeError, match="static"):
        jax.jit(sum_per_segment)(np.ones(2), np.ones(2, int), 1)
    with pytest.raises(TypeError, match="padding_id must be an integer that is static"):
        jax.jit(reset_position_ids)(np.ones(2, int), padding_id=-1)
    with pytest.raises(ValueError, match="hold 2, but num_segments is 2 and sequences count from 0"):
        sum_per_segment([1, 1], [0, 2], 2, padding_id=-1)
    with pytest.raises(ValueError, match="padding_id must be 0 or negative"):
        segment_ids_from_positions([0, 0], padding_id=1)
