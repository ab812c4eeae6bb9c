from typing import NamedTuple

import torch

from wsod.structures.tensors import move_to_device


class Record(NamedTuple):
    first: object
    second: object


def test_nested_tensors_move_and_containers_keep_their_types():
    tensor = torch.ones(2)
    nested = Record({"key": [tensor]}, (tensor, None, "text"))
    moved = move_to_device(nested, torch.device("meta"))
    assert (type(moved), type(moved.first["key"]), type(moved.second)) == (Record, list, tuple)
    assert moved.first["key"][0].is_meta
    assert moved.second[0].is_meta
    assert moved.second[1:] == (None, "text")
