"""None of these needs a GPU, so none shows that a copy to or from one works."""

import collections

import msgpack
import pytest

from aiokt.wire.codecs import cuda, decode, encode
from aiokt.wire.errors import SerializationError

torch = pytest.importorskip("torch")

exact_codecs = pytest.mark.parametrize("codec", ["msgpack", "pickle"])


def size(payload):
    return sum(map(len, payload)) if isinstance(payload, list) else len(payload)


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(256, 128), torch.nn.Linear(128, 256, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.fixture
def sent_as_cuda(monkeypatch):
    """Tensors on the CPU take the way of those on a GPU, to a receiver that has none."""
    monkeypatch.setattr(cuda, "holds", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@exact_codecs
def test_a_state_dict_keeps_the_versions_of_its_modules(codec):
    class Versioned(torch.nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    state, model = Versioned(2, 2).state_dict(), Versioned(2, 2)
    back = decode(encode(state, codec), codec)
    model.load_state_dict(back)
    assert (type(back), list(back), model.loaded_version) == (collections.OrderedDict, list(state), 7)
    assert torch.equal(model.weight, state["weight"])


def test_the_first_release_reads_a_state_dict():
    def read(items):
        if not items or type(items[0]) is not msgpack.ExtType:
            return items
        return {5: lambda keys, values: dict(zip(keys, values, strict=True)), 43: lambda data, *_: data}[
            items[0].code
        ](*items[1:])

    state = tied_model().state_dict()
    back = msgpack.unpackb(encode(state, "msgpack", inline=True), list_hook=read)
    assert list(back.items()) == [(name, tensor.numpy().tobytes()) for name, tensor in state.items()]


@exact_codecs
@pytest.mark.parametrize("inline", [False, True])
def test_a_receiver_without_a_gpu_gets_cuda_tensors_on_its_cpu(codec, inline, sent_as_cuda):
    square = torch.arange(40_000.0).view(200, 200)
    tensors = [square, square.T, square[:9], square[1:10], square.view(torch.int32), square.bfloat16()]
    tensors += [torch.nn.Parameter(square), torch.nn.Parameter(square, False), torch.empty(0, 2)]
    tensors += [torch.ones(2, requires_grad=True) * 2, number := torch.tensor([1j]), number.conj()]
    for sent, back in zip(tensors, decode(encode(tensors, codec, inline=inline), codec), strict=True):
        assert (type(back), back.requires_grad, back.is_leaf) == (type(sent), sent.requires_grad, True)
        torch.testing.assert_close(back, sent, rtol=0, atol=0)


@exact_codecs
def test_a_receiver_with_a_gpu_moves_only_cuda_tensors_there(codec, sent_as_cuda, monkeypatch):
    payload = encode(torch.nn.Parameter(torch.ones(2)), codec)
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.to("meta"))
    with cuda.left_on_cpu():
        assert decode(payload, codec).is_cpu
    back = decode(payload, codec)
    assert (type(back), back.is_meta, back.is_leaf) == (torch.nn.Parameter, True, True)
    assert decode(encode(torch.ones(100_000), codec), codec).is_cpu


def check_tied_weights_go_once(codec):
    state = tied_model().state_dict()
    payload = encode(state, codec)
    assert size(payload) < 1.1 * state["0.weight"].nbytes
    back = decode(payload, codec)
    torch.testing.assert_close(back, state, rtol=0, atol=0)
    assert back["0.weight"].data_ptr() == back["1.weight"].data_ptr() != state["0.weight"].data_ptr()


@exact_codecs
def test_tied_cuda_weights_go_once(codec, sent_as_cuda):
    check_tied_weights_go_once(codec)


def test_tied_cpu_weights_are_pickled_once():
    check_tied_weights_go_once("pickle")


def test_a_pickled_cuda_model_keeps_its_ties_and_attributes(sent_as_cuda):
    model = tied_model()
    model[0].weight.note = "kept"
    back = decode(encode(model, "pickle"), "pickle")
    assert back[0].weight is back[1].weight
    assert back[0].weight.note == "kept"


def test_a_sparse_cuda_tensor(sent_as_cuda):
    sparse = torch.eye(2).to_sparse()
    with pytest.raises(SerializationError, match="sparse"):
        encode(sparse, "msgpack")
    assert torch.equal(decode(encode(sparse, "pickle"), "pickle").to_dense(), torch.eye(2))
