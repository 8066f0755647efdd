"""Read handwritten digits that NumPy, PyTorch and JAX hold. Nothing is converted by hand."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch

import packrt

ASSETS = Path(__file__).resolve().parents[1] / "assets"


def main() -> None:
    classify = packrt.Model(packrt.load_module(ASSETS / "digits.so"))["main"]
    images = np.loadtxt(ASSETS / "digits.txt", "float32")[:, 1:] / 16

    _, digits = classify(images)
    print("NumPy:  ", digits.numpy().tolist())

    _, digits = classify(torch.tensor(images))
    print("PyTorch:", torch.from_dlpack(digits).tolist())

    scores, _ = classify(jnp.asarray(images))
    print("JAX:    ", jnp.from_dlpack(scores).argmax(1).tolist())


if __name__ == "__main__":
    main()
