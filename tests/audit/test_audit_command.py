import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fastbdr.audit import audit_command
from fastbdr.audit.encoders import TextEncoder
from fastbdr.cli import main

TOPICS = {
    "weather": ["heavy rain", "a snow storm", "thick fog", "strong wind", "a heat wave"],
    "food": ["a pizza", "tomato soup", "fried rice", "a cheese sandwich", "apple pie"],
    "sport": ["a football match", "a tennis final", "a marathon", "a golf cup", "a hockey game"],
}


@pytest.fixture
def run_audit(tmp_path):
    def run_command(path, *options):
        main(["audit", str(path), "--out", str(tmp_path / "out"), *options])
        return pd.read_csv(tmp_path / "out/issues.csv", index_col="index")

    return run_command


def flip_labels(labels, interval):
    """Give every `interval`-th sample the next class. Return the labels and those indices."""
    classes, indices = np.unique(labels, return_inverse=True)
    flipped = np.arange(0, len(labels), interval)
    indices[flipped] = (indices[flipped] + 1) % len(classes)
    return classes[indices], set(flipped.tolist())


def compute_f1(issues, flipped):
    flagged = set(issues.index[issues["flagged"] == 1])
    return 2 * len(flagged & flipped) / (len(flagged) + len(flipped))


@pytest.fixture
def table():
    """Two of the classes differ only in a category, and the third only in a number."""
    generator, classes = np.random.default_rng(0), np.arange(600) // 200
    return pd.DataFrame(
        {
            "code": [f"S{index:04}" for index in range(600)],
            "mass": generator.normal(10 * (classes == 2)).round(2),
            "island": np.where(classes == 0, "north", "=south"),
            "tagged": generator.random(600) < 0.5,
            "seen": pd.Timestamp("2024") + pd.to_timedelta(generator.integers(0, 90, 600), "D"),
            "Species": np.array(["001", "002", "003"])[classes],
        }
    )


def test_audit_and_apply_restore_flipped_labels(run_audit, table, tmp_path, capsys):
    labels, flipped = flip_labels(table["Species"], 10)
    noisy = table.assign(Species=labels)
    noisy.loc[1, "Species"], noisy.loc[2, "mass"] = "", np.nan
    noisy.to_csv(path := tmp_path / "table.csv", index=False)
    issues = run_audit(path, "--label", "species")
    assert "Excluded as ids or row counters: code." in capsys.readouterr().out
    assert sorted(issues.index) == list(range(600))
    assert compute_f1(issues, flipped) > 0.95
    assert issues["score"].isna().sum() == issues["reviewed_label"].notna().sum() + 1 == 1
    assert issues.loc[599, ["id", "data.island"]].tolist() == ["row 601", "'=south"]
    assert issues["data.code"].iloc[0] in (tmp_path / "out/report.html").read_text()

    issues.loc[1, "reviewed_label"] = 1  # pandas, like Excel, has converted 001 to 1
    issues.sort_values("label").to_csv(review_path := tmp_path / "review.csv", sep=";")
    clean_path = tmp_path / "clean.csv"
    main(["apply", str(path), str(review_path), "--out", str(clean_path), "--accept-suggestions"])
    clean, original = pd.read_csv(clean_path, dtype=str), pd.read_csv(path, dtype=str)
    assert clean["Species"][1] == "001"
    assert (clean.pop("Species") != table["Species"]).sum() <= 5
    pd.testing.assert_frame_equal(clean, original.drop(columns="Species"))


def test_noise_rate_option_sets_flagged_fraction(run_audit, table, tmp_path):
    labels, flipped = flip_labels(table["Species"], 10)
    table.assign(Species=labels).to_csv(path := tmp_path / "table.csv", index=False)
    issues = run_audit(path, "--label", "species", "--noise-rate", "0.05")
    flagged = set(issues.index[issues["flagged"] == 1])
    assert flagged < flipped
    assert len(flagged) == pytest.approx(30, abs=3)


def test_clean_table_has_no_flags_and_previous_review_is_archived(run_audit, table, tmp_path):
    table.to_parquet(path := tmp_path / "table.parquet")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/issues.csv").write_text("a review")
    assert run_audit(path, "--label", "species")["flagged"].sum() == 0
    assert (tmp_path / "out/earlier/1/issues.csv").read_text() == "a review"


def test_neighbor_vote_replaces_large_probability_matrix(
    run_audit, table, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(audit_command, "_MAX_PROBABILITY_COUNT", 1000)
    labels, flipped = flip_labels(table["Species"], 10)
    table.assign(Species=labels).to_csv(path := tmp_path / "table.csv", index=False)
    assert compute_f1(run_audit(path, "--label", "species"), flipped) > 0.9
    assert "nearest neighbors" in capsys.readouterr().out


@pytest.mark.parametrize("with_numbers", [False, True])
def test_text_audit_ranks_flipped_labels_first(run_audit, tmp_path, with_numbers):
    places, days = ["town", "the park", "Paris"], ["today", "on Monday", "tonight", "next week"]
    rows = [
        (f"There is {subject} in {place} {day}.", topic)
        for topic, subjects in TOPICS.items()
        for subject, place, day in itertools.product(subjects, places, days)
    ]
    frame = pd.DataFrame(rows, columns=["text", "topic"])
    frame["topic"], flipped = flip_labels(frame["topic"], 7)
    if with_numbers:
        frame["views"] = np.random.default_rng(0).integers(0, 1000, len(frame))
    frame.to_json(path := tmp_path / "texts.jsonl", orient="records", lines=True)
    issues = run_audit(path)
    assert set(issues.index[: len(flipped)]) == flipped
    assert frame["text"][issues.index[0]] in (tmp_path / "out/report.html").read_text()


def test_text_embeddings_match_unbatched_mean_pooling():
    from transformers import AutoModel, AutoTokenizer

    texts = ["short", "a much longer sentence about a lost card", "", "word " * 2000]
    encoder = TextEncoder(None, "cpu")
    tokenizer = AutoTokenizer.from_pretrained(encoder.model_name)
    model = AutoModel.from_pretrained(encoder.model_name)
    for text, embedding in zip(texts, encoder.embed(texts), strict=True):
        inputs = tokenizer(text, truncation=True, return_tensors="pt")
        with torch.no_grad():
            mean = model(**inputs).last_hidden_state[0].mean(0)
        assert np.linalg.norm(embedding - (mean / mean.norm()).numpy()) < 0.03  # bfloat16


@pytest.fixture
def image_directory(tmp_path):
    """Stripes and discs. `stripes/0.png` is a disc."""
    y, x = np.mgrid[:48, :48]
    for name, index in itertools.product(["-discs", "stripes"], range(6)):
        is_disc = name == "-discs" or index == 0
        mask = np.hypot(x - 24, y - 24) < 10 + index if is_disc else x // (3 + index) % 2 == 0
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(tmp_path / "images" / name / f"{index}.png")
    (tmp_path / "images/-discs/broken.png").write_text("not an image")
    return tmp_path / "images"


@pytest.mark.parametrize("options", [[], ["--model", "timm/resnet18.a1_in1k"]])
def test_image_audit_and_manifest(run_audit, image_directory, tmp_path, capsys, options):
    issues = run_audit(image_directory, *options)
    assert "broken.png" in capsys.readouterr().err
    assert (len(issues), issues["id"].iloc[0]) == (12, "stripes/0.png")
    assert (tmp_path / "out/report.html").read_text().count("<img") > 0

    issues["reviewed_label"] = issues["id"].map(
        {"stripes/0.png": "-discs", "stripes/5.png": "drop"}
    )
    issues.to_csv(review_path := tmp_path / "review.csv")
    arguments = ["apply", str(image_directory), str(review_path), "--out", str(tmp_path / "m.csv")]
    main(arguments)
    manifest = pd.read_csv(tmp_path / "m.csv")
    assert all((image_directory / path).is_file() for path in manifest["path"])
    assert manifest["label"].tolist() == ["'-discs"] * 7 + ["stripes"] * 4

    (image_directory / "stripes/1.png").write_bytes(
        (image_directory / "stripes/2.png").read_bytes()
    )
    with pytest.raises(SystemExit, match="other data"):
        main(arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "sentence-transformers/all-MiniLM-L6-v2"], "--model must encode images"),
        (["--model", "./no/such/directory"], "cannot load the model"),
        (["--label", "x"], "table options need a file"),
    ],
)
def test_invalid_image_options_are_rejected(run_audit, image_directory, options, message):
    with pytest.raises(SystemExit, match=message):
        run_audit(image_directory, *options)


def test_input_named_like_output_is_rejected(run_audit, table, tmp_path):
    (tmp_path / "out").mkdir()
    table.to_csv(path := tmp_path / "out/issues.csv")
    with pytest.raises(SystemExit, match="would replace the input"):
        run_audit(path)
