import pytest
import torch
import toys

import paredown

torch.set_num_threads(1)  # toys gain nothing from more, and the tests run in several processes


@pytest.fixture(scope="session")
def tokenizer():
    return toys.make_tokenizer()


@pytest.fixture(scope="session")
def source(tmp_path_factory, tokenizer):
    """The folder of a toy that has learnt the text of `data`. Tests must not change it."""
    return toys.save(toys.teach(toys.make_llama(), tokenizer), tokenizer, tmp_path_factory.mktemp("source") / "toy")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "animals.txt"
    path.write_text("\n".join(toys.sentences(3000, seed=1)))
    return path


@pytest.fixture(scope="session")
def pruned(source, data, tmp_path_factory):
    output = tmp_path_factory.mktemp("pruned")
    return paredown.prune(source, keep="40%", data=data, effort="fast", output=output, **toys.QUICK)
