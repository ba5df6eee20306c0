import numpy as np
import pytest

from aiokt.wire.codecs import decode, encode
from aiokt.wire.codecs.in_place import can_fill, fill_in_place


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_arrays_keep_their_memory_and_other_entries_are_replaced():
    whole = np.zeros((2, 4))
    dest = {"layers": [whole[:, ::2], (np.zeros(()), "relu")], "step": 0, "betas": (0, 0)}
    fill_in_place(dest, {"step": 7, "betas": (1, 2), "layers": [np.ones((2, 2)), (np.array(3.0), "relu")]})
    assert whole.tolist() == [[1, 0, 1, 0]] * 2
    assert (dest["layers"][1], dest["step"], dest["betas"]) == ((3, "relu"), 7, (1, 2))


@pytest.mark.parametrize(
    ("ours", "stored", "message"),
    [
        (
            np.zeros(2),
            np.ones(1),
            r"\['b'\] is an array of float64 with shape \(2,\), but .* \(1,\) is stored",
        ),
        (np.zeros(2), np.ones(2, "f4"), "float64 .* but an array of float32"),
        (np.zeros(2), 1.0, "but a float is stored"),
        (None, np.ones(2), "is a NoneType, but an array"),
        ({"x": np.zeros(1)}, {"y": np.ones(1)}, r"\['x'\] is not stored; dest\['b'\]\['y'\] is missing$"),
        ([np.zeros(1)], {0: np.ones(1)}, "is a list, but a dict is stored"),
        ([np.zeros(1)], [np.ones(1)] * 9, r"\[5\] is missing; and 3 more$"),
        ((np.zeros(1), 1), (np.ones(1), 2), "a tuple cannot be changed"),
        (np.frombuffer(bytes(8)), np.ones(1), "is read-only"),
    ],
)
def test_nothing_is_written_unless_everything_fits(ours, stored, message):
    dest = {"a": np.zeros(1), "step": 0, "b": ours}
    with pytest.raises(ValueError, match=message):
        fill_in_place(dest, {"a": np.ones(1), "step": 1, "b": stored})
    assert (dest["a"][0], dest["step"]) == (0, 0)


@pytest.mark.parametrize("dest", ["folder", {}, [1], None])
def test_a_dest_with_nothing_to_fill(dest):
    assert not can_fill(dest)
    with pytest.raises(TypeError, match="dest must be a tensor"):
        fill_in_place(dest, dest)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_model_is_filled_through_its_state_dict(torch, keep_vars):
    source, model = (torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)) for _ in range(2))
    source(torch.randn(4, 3))
    stored = decode(encode(source.state_dict(), "msgpack"), "msgpack")
    fill_in_place(model.state_dict(keep_vars=keep_vars), stored)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad and weight.is_leaf for weight in model.parameters())


def test_a_tensor_that_was_made_for_inference(torch):
    with torch.inference_mode():
        dest = torch.zeros(2)
    fill_in_place(dest, torch.ones(2, requires_grad=True))
    assert (dest.tolist(), dest.requires_grad) == ([1, 1], False)


def test_tensors_that_cannot_be_filled(torch):
    class Special(torch.Tensor):
        pass

    ones, special = torch.ones(2), torch.zeros(2).as_subclass(Special)
    for ours, stored, message in [
        (torch.zeros(2, device="meta"), ones, "is a meta"),
        (ones.to_sparse(), ones.to_sparse(), "sparse"),
        (torch.zeros(1).expand(2), ones, "is expanded"),
        (torch.zeros(2, dtype=torch.bfloat16), ones, "bfloat16 .* but a tensor of torch.float32"),
        (torch.zeros(2), ones.numpy(), "but an array"),
        (special, special, "is a Special"),
    ]:
        first = torch.zeros(2)
        with pytest.raises(ValueError, match=message):
            fill_in_place([first, ours], [ones, stored])
        assert not first.any()
