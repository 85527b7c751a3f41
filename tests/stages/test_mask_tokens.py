import numpy as np
import pytest
import scipy.stats
import torch

from tests.stages.token_data import CLS, EOS, MASK, PAD, VOCABULARY, cells_of, counts, ignore_dropped, joined

pytestmark = ignore_dropped


def tokenized(device="cpu"):
    pipe = cells_of(counts(200)).batch(64).to(device)
    return pipe.tokenize("X", 120, vocabulary=VOCABULARY, pad=PAD, cls=CLS, eos=EOS, values=True)


def is_about(share, found):
    return scipy.stats.binomtest(int(found.sum()), found.size, share).pvalue > 1e-3


@pytest.mark.parametrize("share", [0, 0.15, 1])
@pytest.mark.parametrize(("hidden", "token"), [("X_tokens", MASK), ("X_values", -1)])
def test_only_genes_are_masked_and_labels_hold_what_was_there(device, share, hidden, token):
    keys = ("X_tokens", "X_values", "X_mask")
    before = dict(zip(keys, joined(tokenized(device), *keys), strict=True))
    pipe = tokenized(device).mask_tokens("X", share, token=token, values=hidden == "X_values")
    labels, *after = joined(pipe, "X_labels", *keys)
    chosen, is_gene = labels != -100, before["X_tokens"] > EOS
    assert not chosen[~is_gene].any()
    assert is_about(share, chosen[is_gene])
    np.testing.assert_array_equal(labels, np.where(chosen, before[hidden], -100), strict=True)
    expected = before | {hidden: np.where(chosen, token, before[hidden])}
    for key, found in zip(keys, after, strict=True):
        np.testing.assert_array_equal(found, expected[key], strict=True)


def test_berts_shares(device):
    pipe = tokenized(device).mask_tokens("X", 0.5, token=MASK, keep=0.1, randomize=0.2)
    before, (tokens, labels) = joined(tokenized(device), "X_tokens"), joined(pipe, "X_tokens", "X_labels")
    chosen = labels != -100
    assert is_about(0.5, chosen[before > EOS])
    assert (tokens == before)[~chosen].all()
    tokens, labels = tokens[chosen], labels[chosen]
    assert is_about(0.7, tokens == MASK)
    assert is_about(0.1 + 0.2 / len(VOCABULARY), tokens == labels)
    others = tokens[(tokens != MASK) & (tokens != labels)]
    seen = [np.count_nonzero(others == token) for token in VOCABULARY.values()]
    assert sum(seen) == len(others)
    assert scipy.stats.chisquare(seen).pvalue > 1e-3


def test_places_are_chosen_independently():
    pipe = cells_of(np.ones((256, 200), "f4")).batch(64).tokenize("X", 200).mask_tokens("X", 0.3, token=200)
    chosen = joined(pipe, "X_labels") != -100
    for neighbours in (
        chosen[::2] & chosen[1::2],
        chosen[:, ::2] & chosen[:, 1::2],
        chosen[:64] & chosen[64:128],
    ):
        assert is_about(0.09, neighbours)


def test_padding_that_looks_like_a_feature_is_not_masked(device):
    pipe = cells_of(np.array([[3, 0, 1]], "f4")).batch().to(device).tokenize("X", 4, pad=0)
    [batch] = pipe.mask_tokens("X", 1, token=9)
    assert batch["X_tokens"].tolist() == [[9, 9, 0, 0]]
    assert batch["X_labels"].tolist() == [[0, 2, -100, -100]]


def test_it_follows_a_map_and_changes_no_input():
    held = []

    def shorten(batch):
        held.append({"X_tokens": batch["X_tokens"].int()[:, :9], "X_mask": batch["X_mask"].long()[:, :9]})
        return held[-1]

    labels = joined(tokenized().map(shorten).mask_tokens("X", 1, token=MASK), "X_labels")
    before = joined(tokenized(), "X_tokens")[:, :9]
    np.testing.assert_array_equal(labels, np.where(before > EOS, before, -100))
    np.testing.assert_array_equal(joined(held, "X_tokens"), before)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda pipe: pipe.mask_tokens("X_tokens", token=1), KeyError, r"tokenizes are \['X'\]"),
        (lambda pipe: pipe.mask_tokens("X", 15, token=1), ValueError, "from 0 to 1"),
        (lambda pipe: pipe.mask_tokens("X", token="<mask>"), TypeError, r"token=vocabulary\['<mask>'\]"),
        (lambda pipe: pipe.mask_tokens("X", token=-1), ValueError, "0 or more"),
        (lambda pipe: pipe.mask_tokens("X", token=41), ValueError, "also the token of a feature"),
        (lambda pipe: pipe.mask_tokens("X", token=1, keep=0.6, randomize=0.6), ValueError, "sum to 1.2"),
        (lambda pipe: pipe.mask_tokens("X", token=1, values=True, randomize=0.1), ValueError, "randomize"),
        (lambda pipe: pipe.mask_tokens("X", token=1).mask_tokens("X", token=1), ValueError, "overwrite"),
        (
            lambda pipe: pipe.log1p("X", out="Y").tokenize("Y", 4).mask_tokens("Y", token=-1, values=True),
            ValueError,
            "values=True.* before it",
        ),
        (
            lambda pipe: pipe.concat(cells_of(counts()).batch().tokenize("X", 4)).mask_tokens("X", token=999),
            ValueError,
            "different special tokens",
        ),
        (
            lambda pipe: pipe.map(lambda b: b | {"X_mask": b["X_mask"][:, 1:]}).mask_tokens("X", token=1),
            ValueError,
            "one shape",
        ),
        (
            lambda pipe: pipe.map(lambda b: b | {"X_tokens": b["X_tokens"].to(torch.uint8)}).mask_tokens(
                "X", token=1
            ),
            TypeError,
            "cannot hold -100",
        ),
    ],
)
def test_bad_options(build, error, message):
    with pytest.raises(error, match=message):
        list(build(tokenized()))
