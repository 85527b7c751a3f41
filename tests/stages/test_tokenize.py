import math
import types

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from tests.stages.token_data import CLS, EOS, GENES, PAD, VOCABULARY, cells_of, counts, ignore_dropped, joined

pytestmark = ignore_dropped

# Genes that lie far apart share a token, some of them by threes.
SHARED = {name: 4 + token % 130 for name, token in VOCABULARY.items()}


def sums_by_token(row, vocabulary):
    """Each token's non-zero sum, in the order of the tokens' first columns."""
    sums = {}
    for name, value in zip(GENES, row.tolist(), strict=True):
        if name in vocabulary:
            sums[vocabulary[name]] = sums.get(vocabulary[name], 0) + (0 if np.isnan(value) else value)
    return {token: value for token, value in sums.items() if value}


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("vocabulary", "cls", "eos"),
    [(VOCABULARY, CLS, EOS), (VOCABULARY, None, EOS), (SHARED, CLS, None), (SHARED, None, None)],
)
def test_ranks_with_a_vocabulary_special_tokens_and_values(device, dense, vocabulary, cls, eos):
    values = counts()
    values[::3, ::2] *= -1  # Some sums cancel.
    values[::5, 8] = np.nan
    scale = {name: 1 + token % 3 for name, token in vocabulary.items()}
    pipe = cells_of(values).batch(20).to(device)
    pipe = (pipe.densify() if dense else pipe).tokenize(
        "X", 50, vocabulary=vocabulary, scale=scale, pad=PAD, cls=cls, eos=eos, values=True, pad_value=-99
    )
    found = joined(pipe, "X_tokens", "X_mask", "X_values")
    assert [each.dtype for each in found] == [np.int64, bool, np.float32]
    before, after = ([] if token is None else [(token, -99)] for token in (cls, eos))
    for row, tokens, mask, kept in zip(values, *found, strict=True):
        genes = sorted(sums_by_token(row, vocabulary).items(), key=lambda each: -each[1] / (1 + each[0] % 3))
        expected = before + genes[: 50 - len(before + after)] + after
        assert list(zip(tokens, kept, strict=True)) == expected + [(PAD, -99)] * (50 - len(expected))
        assert mask.tolist() == [place < len(expected) for place in range(50)]


@pytest.mark.parametrize("vocabulary", [VOCABULARY, SHARED])
def test_feature_order_keeps_short_cells_whole_and_samples_long_ones(device, vocabulary):
    pipe = cells_of(counts()).batch(20).to(device)
    pipe = pipe.tokenize("X", 61, vocabulary=vocabulary, cls=CLS, order="feature", values=True)
    for row, tokens, mask, values in zip(
        counts(), *joined(pipe, "X_tokens", "X_mask", "X_values"), strict=True
    ):
        genes = list(sums_by_token(row, vocabulary).items())
        first, *found = zip(tokens[mask], values[mask], strict=True)
        assert first == (CLS, 0)
        assert len(found) == min(len(genes), 60)
        assert found == [gene for gene in genes if gene in found]


def test_the_sample_is_uniform():
    pipe = cells_of(np.tile(np.arange(1, 7, dtype="f4"), (4000, 1))).batch(500)
    tokens = joined(pipe.tokenize("X", 3, order="feature"), "X_tokens")
    subsets, seen = np.unique(tokens, axis=0, return_counts=True)
    assert len(subsets) == 20
    assert scipy.stats.chisquare(seen).pvalue > 1e-3


@pytest.mark.parametrize("order", ["rank", "feature"])
@pytest.mark.parametrize("multiple", [True, 16])
def test_trimming_cuts_each_batch_to_its_longest_cell_and_changes_nothing_else(device, order, multiple):
    values = counts()
    values = values[np.argsort(np.count_nonzero(values, axis=1))]
    options = {"vocabulary": VOCABULARY, "cls": CLS, "eos": EOS, "order": order, "values": True}
    whole, trimmed = (
        cells_of(values)
        .batch(8)
        .to(device)
        .tokenize("X", 150, trim=trim, **options)
        .mask_tokens("X", token=1)
        for trim in (False, multiple)
    )
    lengths = []
    for full, short in zip(whole, trimmed, strict=True):
        lengths.append(min(math.ceil(int(full["X_mask"].sum(1).max()) / multiple) * multiple, 150))
        for key in ("X_tokens", "X_mask", "X_values", "X_labels"):
            assert torch.equal(short[key], full[key][:, : lengths[-1]])
            assert short[key].is_contiguous()
    assert lengths[0] < 19 + multiple
    assert lengths[-1] == 150


@pytest.mark.parametrize("trim", [-1, 1.5, "64", 1 << 30])
def test_a_trim_that_is_no_usable_multiple_is_refused(trim):
    with pytest.raises(ValueError, match="trim must be"):
        cells_of(counts()).batch().tokenize("X", 1 << 40, trim=trim)


def test_a_batch_of_empty_cells_keeps_one_place(device):
    pipe = cells_of(np.zeros((3, 2), "f4")).batch().to(device).bin("X")
    [plain], [special] = (pipe.tokenize("X", 9, trim=True, **extra) for extra in ({}, {"cls": 7, "eos": 8}))
    assert plain["X_tokens"].tolist() == [[-1]] * 3
    assert not plain["X_mask"].any()
    assert special["X_tokens"].tolist() == [[7, 8]] * 3
    assert special["X_mask"].all()


def test_the_warning_gives_the_share_of_dropped_features_and_the_callers_line():
    with pytest.warns(UserWarning, match=r"lacks 43 of the 300 features of 'X' \(14.3%\)") as seen:
        cells_of(counts()).batch().tokenize("X", 4, vocabulary=VOCABULARY)
    assert [warning.filename for warning in seen] == [__file__]


def test_dictionaries_come_in_any_mapping_and_with_numpy_scalars():
    scale = {name: 1 + token % 5 for name, token in VOCABULARY.items()}
    pipe = cells_of(counts()).batch()
    expected = joined(pipe.tokenize("X", 9, vocabulary=VOCABULARY, scale=scale), "X_tokens")
    for vocabulary, divisors in [
        ({name: np.int16(token) for name, token in VOCABULARY.items()}, scale | {"unknown": np.nan}),
        (types.MappingProxyType(VOCABULARY), types.MappingProxyType(scale)),
        (pd.Series(VOCABULARY)[::-1], pd.Series(scale)[::-1]),
        (VOCABULARY, [scale.get(name, 0) for name in GENES]),
    ]:
        found = joined(pipe.tokenize("X", 9, vocabulary=vocabulary, scale=divisors), "X_tokens")
        np.testing.assert_array_equal(found, expected)


@pytest.mark.filterwarnings("ignore:Variable names are not unique", "ignore:.*more than once")
def test_features_with_one_name_are_summed_without_overflow(device):
    pipe = cells_of(np.array([[200, 250, 100]], "u1"), ["a", "b", "a"]).batch().to(device)
    [batch] = pipe.tokenize("X", 2, vocabulary={"a": 5, "b": 6}, values=True)
    assert (batch["X_tokens"].tolist(), batch["X_values"].tolist()) == ([[5, 6]], [[300, 250]])


def test_float64_values_stay_exact(device):
    [batch] = cells_of(np.array([[0.1, 0.7]])).batch().to(device).tokenize("X", 2, values=True)
    assert batch["X_values"].tolist() == [[0.7, 0.1]]


def test_calls_without_the_newer_options_keep_their_checkpoint_identity():
    pipe = cells_of(counts()).batch().tokenize("X", 5, scale=np.arange(1, 301), pad=0)
    plain = cells_of(counts()).batch().tokenize("X", 2048)
    identities = [each.as_dataset().state_dict()["identity"]["transforms"] for each in (pipe, plain)]
    assert identities == ["tokenize:X:5:0:2b51ce07b3bca601", "tokenize:X:2048:-1:"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vocabulary": "tokens.pkl"}, TypeError, "mapping from feature names"),
        ({"vocabulary": {}}, ValueError, "empty"),
        ({"vocabulary": {5: "gene1"}}, ValueError, "not 5 to 'gene1'"),
        ({"vocabulary": {"gene1": 1.5}}, ValueError, "integers"),
        ({"vocabulary": {"gene1": -1}}, ValueError, "0 or more"),
        ({"vocabulary": pd.Series([1, 2], ["gene1", "gene1"])}, ValueError, "more than once"),
        ({"vocabulary": {"ENSG1": 1}}, KeyError, "var_names="),
        ({"vocabulary": VOCABULARY, "scale": {"gene1": 1}}, KeyError, "lacks 256 features .* 'gene2'"),
        ({"vocabulary": {"gene1": 4}, "scale": {"gene1": 0}}, ValueError, "positive"),
        ({"vocabulary": SHARED, "scale": np.arange(1, 301)}, ValueError, "different scales"),
        ({"vocabulary": VOCABULARY, "eos": VOCABULARY["gene1"]}, ValueError, "also the token of a feature"),
        ({"cls": 0}, ValueError, "such as 300"),
        ({"cls": "<cls>"}, TypeError, r"cls=vocabulary\['<cls>'\]"),
        ({"cls": True}, ValueError, "token's number"),
        ({"cls": 300, "eos": 301}, ValueError, "length must be 3 or more"),
        ({"order": "random"}, ValueError, '"rank" or "feature"'),
        ({"order": "feature", "scale": np.ones(300)}, ValueError, "only changes ranks"),
        ({"values": True, "pad_value": None}, TypeError, "pad_value must be a number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cells_of(counts()).batch().tokenize("X", 2, **options)


def test_features_that_the_pipe_does_not_know():
    pipe = cellpipes.Batches(IterableWrapper([{"X": counts()}]))
    with pytest.raises(ValueError, match="no known names"):
        pipe.tokenize("X", 4, vocabulary=VOCABULARY)
    with pytest.raises(ValueError, match="also the token of a feature"):
        list(pipe.tokenize("X", 4, cls=2))
    narrowed = cells_of(counts()).batch().densify().map(lambda batch: {"X": batch["X"][:, 1:]})
    with pytest.raises(ValueError, match="built for 300 features"):
        list(narrowed.tokenize("X", 4, vocabulary=VOCABULARY))


def test_bins_are_never_summed():
    with pytest.raises(ValueError, match="sum of their bins"):
        cells_of(counts()).batch().bin("X").tokenize("X", 4, vocabulary=SHARED, values=True)
