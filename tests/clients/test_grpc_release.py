"""A client that was generated from the released proto keeps working."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc


@pytest.fixture(scope="module")
def released(tmp_path_factory: pytest.TempPathFactory) -> Any:
    """The released file, in a pool of its own, since its names are those of today's."""
    out, folder = tmp_path_factory.mktemp("released") / "descriptors", Path(__file__).parent / "released"
    assert protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={out}", "inference.proto"]) == 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file[0])
    return pool.FindFileByName("inference.proto")


def promises(file: Any) -> Iterator[tuple[Any, ...]]:
    """What a generated client relies on, for each method, field and enum value."""
    for service in file.services_by_name.values():
        for it in service.methods:
            yield it.full_name, it.input_type.full_name, it.output_type.full_name, it.server_streaming
    for enum in file.enum_types_by_name.values():
        yield from ((enum.full_name, value.name, value.number) for value in enum.values)
    messages = list(file.message_types_by_name.values())
    while messages:
        message = messages.pop()
        messages += message.nested_types
        for it in message.fields:
            within = getattr(it.message_type, "full_name", None), getattr(it.containing_oneof, "name", None)
            yield it.full_name, it.number, it.type, it.is_repeated, *within


def test_fields_are_only_added(released: Any, pb: Any) -> None:
    before = set(promises(released))
    assert len(before) > 100 and before - set(promises(pb.DESCRIPTOR)) == set()


def test_a_released_client_gets_the_messages_that_it_expects(released: Any, channel: grpc.Channel) -> None:
    def call(name: str, **fields: Any) -> Any:
        method = released.services_by_name["Inference"].methods_by_name[name]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        kind = channel.unary_stream if method.server_streaming else channel.unary_unary
        return kind(f"/baton.v1.Inference/{name}", request.SerializeToString, reply.FromString)(request(**fields))

    ids = call("Tokenize", text="One, two").token_ids
    assert call("Detokenize", token_ids=ids).text == "One, two"
    sampling = {"max_tokens": 2, "ignore_eos": True}
    messages = list(call("Generate", token_ids=ids, sampling=sampling, output={"hidden_states": True}))
    assert [message.HasField("prompt") for message in messages] == [True, False, False]
    assert [message.HasField("usage") for message in messages] == [False, False, True]
    assert len(messages[0].prompt.hidden_states) == len(ids)
    [embedding] = call("Embed", inputs=[{"token_ids": ids}]).embeddings
    assert len(embedding.values) == call("GetModelInfo").hidden_size
    assert [model.name for model in call("ListModels").models] == ["m"]
    assert call("Abort", request_ids=["none"]).aborted == 0
