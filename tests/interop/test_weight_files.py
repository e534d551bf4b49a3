"""Tensors are read as torch reads them, from safetensors and from pickles."""

import numpy as np
import pytest

from uzaleat.interop.hf import weight_files
from uzaleat.interop.hf.weight_files import WeightFile

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_tensor_or_some_of_its_columns_is_read_either_way_round(dtype, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.setattr(weight_files, "PIECE_BYTES", 200)
    shapes = (7,), (31, 7), (5, 1, 7), (3, 4, 30)
    tensors = {str(shape): torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes}
    save_file(tensors, tmp_path / "weights")
    file = WeightFile(tmp_path / "weights", "weights")
    for name, tensor in tensors.items():
        assert (file.dtype(name), file.shape(name)) == (dtype, tensor.shape)
        np.testing.assert_array_equal(file.read(name), tensor.float(), strict=True)
        np.testing.assert_array_equal(file.read(name, True, slice(2, 5)), tensor.float().numpy()[..., 2:5].T)
