import pytest


@pytest.fixture
def card():
    """The GPU. With OPT_FUSE_REHEARSE=h100 it is a stand-in that runs launches on the emulator."""
    pytest.importorskip("torch")
    from card import open_card

    with open_card() as opened:
        if opened is None:
            pytest.skip("there is no GPU")
        yield opened


@pytest.fixture
def real_card(card):
    if card.is_rehearsal:
        pytest.skip("a rehearsal cannot stand in for the card here")
    return card


@pytest.fixture
def example(card, root, tmp_path):
    """The file of the README's chain. A rehearsal gets the same chain at a smaller size."""
    if not card.is_rehearsal:
        return root / "examples" / "w8a8_decode.mlir"
    from layer_kernels import capture_w8a8

    path = tmp_path / "w8a8.mlir"
    path.write_text(str(capture_w8a8(1, 128, 256, card.gpu.name)))
    return path
