import random
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import fastbdr
from fastbdr.report import (
    Evaluation,
    ReportData,
    SampleResults,
    StepHistory,
    TrainingRun,
    write_page,
)
from fastbdr.report.class_stats import build_confusion_matrix


@pytest.fixture
def render_page(tmp_path):
    def write(bdr, **options):
        bdr.report(tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text("utf-8")

    return write


def get_section_rows(page, section_id):
    """Return the text of each cell in each table row of a section."""
    section = page.partition(f'<section id="{section_id}">')[2].partition("</section>")[0]
    rows = re.findall(r"<tr>(.*?)</tr>", section, re.S)
    cells = [re.findall(r"<t[dh]\b.*?>(.*?)</t[dh]>", row, re.S) for row in rows]
    return [[" ".join(re.sub("<.*?>", "", cell).split()) for cell in row] for row in cells]


def test_summary_separates_flagged_from_removed(make_bdr, render_page):
    bdr = make_bdr(remove=False)[0]
    bdr.exclude([198, 199])
    text = render_page(bdr, classes=["ant", "bee", "cat", "dog"])
    flagged_count = int(bdr.flagged.sum())
    assert 30 < flagged_count <= 40
    assert f"{flagged_count} of 200 samples flagged, 2 removed" in text
    assert f"Flagged but still trained on: {flagged_count}." in text
    assert "Removed without being flagged: 2." in text


def test_class_sections_show_rates_and_confusions(make_bdr, tmp_path):
    issues = replace(
        make_bdr(flipped_count=0)[0].get_label_issues(),
        flagged=np.isin(np.arange(200), [1, 5, 9]),
        class_noise_rates=np.array([0, 0.075, np.nan, 0]),
        class_names={0: "ant", 1: "bee", 2: "cat", 3: "dog"},
    )
    issues.suggested_indices[[1, 5, 9]] = 3
    issues.to_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "“dog” instead of “bee” (3)" in text
    assert get_section_rows(text, "classes")[2:4] == [
        ["bee", "7.5%", "3", "0", "50", ""],
        ["cat", "–", "0", "0", "50", ""],
    ]
    confusions = get_section_rows(text, "confusions")
    assert (confusions[2], confusions[-1]) == (["bee", "", "47", "", "3"], ["bee → dog", "3"])


def test_unflagged_samples_are_not_called_wrong(make_bdr, render_page):
    text = render_page(make_bdr(flipped_count=0)[0])
    assert "No label is flagged" in text
    assert text.count(", not flagged") == 40


def test_texts_and_rows_are_shown_whole(make_bdr, render_page):
    samples = [{"text": f"sample {index} " * 500 + "end", "age": index} for index in range(200)]
    bdr = make_bdr(data=samples)[0]
    top_index = bdr.suspects(1)[0].index
    header, first_row, *_ = get_section_rows(render_page(bdr), "suspects")
    assert header == ["Sample", "text", "age"]
    assert first_row[1:] == [samples[top_index]["text"], str(top_index)]
    assert "sample 1" not in render_page(bdr, images=False)


def test_model_class_names_are_used(make_bdr, render_page):
    bdr = make_bdr()[0]
    bdr.class_names = {0: "ant", 1: "bee", 2: "cat", 3: "dog"}
    assert get_section_rows(render_page(bdr), "classes")[1][0] == "ant"
    assert get_section_rows(render_page(bdr, classes="wxyz"), "classes")[1][0] == "w"


def test_multi_label_classes_are_named_by_label():
    bdr = fastbdr.BDR(2)
    logits = torch.tensor([[3.0, 3, -3], [3, 3, 3]], requires_grad=True)
    target = torch.tensor([[1.0, 1, 1], [1, 0, 1]])
    bdr.binary_cross_entropy_with_logits(logits, target, torch.arange(2))
    bdr.class_names = ["ant", "bee", "cat"]
    assert bdr.get_label_issues().to_pandas()["label_name"].tolist() == ["cat", "not bee"]


def test_label_issues_are_a_copy_of_the_run(make_bdr):
    bdr, logits, labels = make_bdr()
    issues = bdr.get_label_issues()
    np.testing.assert_array_equal(issues.flagged, bdr.flagged)
    np.testing.assert_array_equal(issues.removed, ~bdr.keep)
    np.testing.assert_array_equal(issues.scores, bdr.scores)
    bdr.observe(logits, (labels + 1) % 4, torch.arange(200))
    bdr.step()
    np.testing.assert_array_equal(issues.labels, labels)


def test_repr_counts_flagged_and_removed(make_bdr):
    bdr = make_bdr(remove=False)[0]
    counts = f"step 1, 200 samples, {int(bdr.flagged.sum())} flagged, 0 removed"
    assert repr(bdr) == f"<BDR: {fastbdr.Auto()!r}, {counts}>"


def test_history_splits_histogram_by_status():
    losses = torch.randn(5000).mul(2).exp()
    losses[::100] = torch.nan
    bdr = fastbdr.BDR(6000, policy=fastbdr.Periodic(every_epochs=1))
    bdr.exclude(range(0, 6000, 7))
    bdr.record(losses.clone().requires_grad_(), torch.arange(5000))
    bdr.step()
    keep, mean = bdr.keep[:5000], losses.double().nanmean()
    status_masks = keep & (losses <= mean), keep & (losses > mean), ~keep
    expected = [fastbdr.analyze(losses, mask=mask).histogram for mask in status_masks]
    np.testing.assert_array_equal(bdr.history[0].histogram_by_status, expected)
    assert np.isnan(bdr.history[0].accuracy)


def test_history_has_accuracy_and_duration(make_bdr):
    (entry,) = make_bdr()[0].history
    assert entry.accuracy == 0.8
    assert entry.seconds > 0


def test_report_before_first_step(render_page):
    assert "Before the first step" in render_page(fastbdr.BDR(1))


@pytest.mark.parametrize("loss", [0.0, -3.0, 1e30, torch.nan])
def test_constant_losses_without_logits(render_page, loss):
    bdr = fastbdr.BDR(50)
    for _ in range(2):
        bdr.record(torch.full((50,), loss, requires_grad=True), torch.arange(50))
        bdr.step()
    text = render_page(bdr)
    assert "0 of 50 samples flagged, 0 removed" in text
    assert not re.search(r"\b(nan|inf|None)\b", text)


def test_evaluation_skips_ignore_index(make_bdr, render_page):
    target = torch.tensor([-100, 0, 1, 1])
    text = render_page(make_bdr()[0], test=(torch.eye(2)[[0, 0, 1, 0]], target))
    assert "1 of 3 wrong" in text
    assert "#3<" in text.partition("Errors with the highest loss")[2]


def test_confusion_rows_are_given_classes():
    matrix = build_confusion_matrix(np.array([2, 2, 7]), np.array([7, 7, 7]))
    assert (matrix.classes, matrix.counts) == ([2, 7], [[0, 2], [0, 1]])


def test_failed_report_preserves_existing_file(make_bdr, render_page, tmp_path):
    bdr, logits, labels = make_bdr()
    earlier = render_page(bdr)
    with pytest.raises(TypeError, match="logits, target"):
        render_page(bdr, test=logits)
    with pytest.raises(ValueError, match="target"):
        render_page(bdr, test=(logits, labels[1:]))
    assert [file.read_text("utf-8") for file in tmp_path.iterdir()] == [earlier]


def test_images_and_class_names_default_to_dataset(make_bdr, images, render_page):
    images.classes = ["ant", "bee", "cat", "dog"]
    bdr = make_bdr(data=Subset(images, range(200)))[0]
    assert render_page(bdr).count("<img") == 40
    assert "<bdi>ant</bdi>" in render_page(bdr)
    assert "<img" not in render_page(bdr, images=False)


def test_missing_pillow_warns(make_bdr, images, render_page, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.warns(UserWarning, match=r"fastbdr\[report\]"):
        assert "of 200 samples flagged" in render_page(make_bdr(data=images)[0])


def test_unindexable_dataset_warns(make_bdr, render_page):
    with pytest.warns(UserWarning, match="shows no samples"):
        assert "of 200 samples flagged" in render_page(make_bdr(data=set(range(200)))[0])


def test_report_preserves_rng_state(make_bdr, render_page):
    class Augmented:
        def __getitem__(self, index):
            return torch.rand(8, 8) + random.random() + np.random.rand()  # noqa: NPY002

    def draw(report):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        if report:
            assert "<img" in render_page(bdr, images=Augmented())
        return Augmented()[0]

    bdr = make_bdr()[0]
    assert torch.equal(draw(report=True), draw(report=False))


def test_page_size_is_bounded(tmp_path):
    size, step_count, generator = 1_000_000, 2000, np.random.default_rng(0)

    def generate_image(_):
        return generator.integers(0, 256, (224, 224, 3), np.uint8)

    labels, other = generator.integers(0, 1000, (2, size))
    values, counts = generator.random(size), generator.integers(0, size, step_count)
    histograms = generator.integers(0, size, (step_count, 3, 64))
    curve, edges = values[:step_count], np.logspace(-20, 12, 65, base=2)
    ids = [f"写真/{i:060}.jpg" for i in range(size)]
    issues = SampleResults(
        flagged=values > 0.6,
        scores=values,
        classes=np.arange(1000),
        label_indices=labels,
        predicted_indices=other,
        suggested_indices=other,
        noise_rate=0.4,
        class_noise_rates=values[:1000],
        reason="",
        removed=values > 0.6,
        ids=ids,
        class_names={i: f"{i} {'<&>' * 100}" for i in range(1000)},
    )
    history = StepHistory(histograms, edges, curve, curve, {"a": curve}, counts, counts, curve)
    test = Evaluation(np.arange(size), labels, other, values, generate_image)
    run = ReportData(issues, generate_image, TrainingRun("Auto", history, values, 0), test)
    write_page(tmp_path / "report.html", run)
    assert (tmp_path / "report.html").stat().st_size < 5e6
