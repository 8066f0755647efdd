"""Train the quickstart's classifier on scikit-learn's bundled 8x8 digits.

Usage: train_digits.py OUT.npz. This is apart from export_digits.py so that the compiler's
environment does not need scikit-learn.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train, held_out, train_labels, held_out_labels = train_test_split(
        pixels, labels, test_size=0.2, stratify=labels, random_state=0
    )
    model = MLPClassifier([32], max_iter=1000, random_state=0).fit(train / 16, train_labels)
    (w1, w2), (b1, b2) = model.coefs_, model.intercepts_
    np.savez(
        sys.argv[1],
        w1=w1,
        b1=b1,
        w2=w2,
        b2=b2,
        pixels=held_out.astype("i8"),
        labels=held_out_labels,
        probabilities=model.predict_proba(held_out / 16),
    )


if __name__ == "__main__":
    main()
