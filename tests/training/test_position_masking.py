import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fastbdr
from tests.helpers import round_trip_state
from tests.multiprocess import run_on_two_ranks

SAMPLE_COUNT = 200


def make_tags(omission_rate=0.3, shape=(20,)):
    """Return a good model's logits, tags in which some entities are 0, and the mask of those."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(2, SAMPLE_COUNT, *shape, generator=generator)
    true_tags = (10 * uniform[0] - 6).long().clamp(min=0)
    tags = true_tags.where(uniform[1] >= omission_rate, 0)
    logits = 6 * F.one_hot(true_tags) + 0.5 * torch.randn(*tags.shape, 4, generator=generator)
    return logits.movedim(-1, 1), tags, tags != true_tags


def run_epochs(bdr, logits, tags, epoch_count=2, **options):
    for _ in range(epoch_count):
        for index in bdr.indices().split(50):
            bdr.cross_entropy(logits[index], tags[index], index, **options)
        bdr.step()
    return bdr


def get_masked(bdr, logits, tags):
    index = torch.arange(len(tags))
    return (copy.deepcopy(bdr).cross_entropy(logits, tags, index, reduction="none") == 0).cpu()


@pytest.mark.parametrize("shape", [(20,), (5, 6)])
def test_masks_and_lists_wrong_positions(device, shape):
    logits, tags, is_wrong = make_tags(shape=shape)
    logits, tags = logits.to(device), tags.to(device)
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags)
    assert torch.equal(get_masked(bdr, logits, tags), is_wrong)
    assert torch.equal(bdr.flagged, is_wrong.flatten(1).any(1))
    assert bdr.keep.all()
    assert bdr.scores[bdr.flagged].min() > bdr.scores[~bdr.flagged].max()
    issues = bdr.get_token_issues(100)
    assert len(issues) == 100
    assert [issue.score for issue in issues] == sorted((i.score for i in issues), reverse=True)
    for issue in issues:
        assert is_wrong[issue.index][issue.position]
        assert (issue.label, issue.predicted) == (0, logits[issue.index].argmax(0)[issue.position])


def test_other_losses_get_the_same_mask():
    logits, tags, is_wrong = make_tags()
    bdr, index = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags), torch.arange(SAMPLE_COUNT)
    assert torch.equal(bdr.weigh_positions(logits, tags, index), (~is_wrong).float())
    losses = bdr.record(torch.ones(tags.shape), index, reduction="none", logits=logits, target=tags)
    assert torch.equal(losses == 0, is_wrong)
    rows, segment_ids = logits.mT.flatten(0, 1), index.repeat_interleave(20)
    bdr.step()
    losses = bdr.cross_entropy(
        rows, tags.flatten(), index, reduction="none", segment_ids=segment_ids
    )
    assert torch.equal(losses == 0, is_wrong.flatten())


@pytest.mark.parametrize(
    ("omission_rate", "options"),
    [
        (0, {}),
        (0.3, {"remove": False}),
        (0.3, {"policy": fastbdr.Auto(noise_rate=0)}),
        (0.3, {"policy": fastbdr.Classic(), "max_removed": 0}),
    ],
)
def test_masks_nothing(omission_rate, options):
    logits, tags, _ = make_tags(omission_rate)
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT, **options), logits, tags)
    assert not get_masked(bdr, logits, tags).any()
    assert len(bdr.get_token_issues(5)) == 5


def test_protect_and_max_removed_limit_the_mask():
    logits, tags, is_wrong = make_tags()
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags)
    bdr.protect(range(100))
    is_wrong[:100] = False
    assert torch.equal(get_masked(bdr, logits, tags), is_wrong)
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT, max_removed=0.04), logits, tags)
    assert 0.01 < get_masked(bdr, logits, tags).float().mean() <= 0.04


def test_unlearned_rare_class_is_not_masked():
    logits, tags, is_wrong = make_tags()
    logits = F.pad(logits, (0, 0, 0, 1), value=-1)
    tags = tags.masked_fill((tags == 1) & (torch.rand(tags.shape) < 0.2), 4)
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags)
    assert torch.equal(get_masked(bdr, logits, tags), is_wrong)


def test_score_does_not_depend_on_length():
    logits, tags = torch.tensor([5.0, 0])[:, None].repeat(2, 1, 50), torch.zeros(2, 50).long()
    tags[:, 0], tags[0, 2:] = 1, -100
    bdr = fastbdr.BDR(2)
    bdr.observe(logits, tags, [0, 1])
    assert bdr.scores[0] == bdr.scores[1] >= 5


@pytest.mark.parametrize("noise_rate", [None, 0.1])
def test_generative_text_is_removed_only_with_noise_rate(noise_rate):
    tokens = torch.randint(300, (SAMPLE_COUNT, 10))
    logits = 8.0 * F.one_hot(tokens, 300).mT
    tokens[:20] = tokens[:20].roll(1, 0)
    bdr = fastbdr.BDR(SAMPLE_COUNT, policy=fastbdr.Auto(noise_rate=noise_rate))
    run_epochs(bdr, logits, tokens, 3)
    assert bdr.scores[:20].min() > bdr.scores[20:].max()
    assert (~bdr.keep).nonzero()[:, 0].tolist() == list(range(20 if noise_rate else 0))
    assert torch.equal(get_masked(bdr, logits, tokens), ~bdr.keep[:, None].expand(-1, 10))


def test_generative_option_disables_the_mask():
    logits, tags, _ = make_tags()
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags, generative=True)
    assert not bdr.flagged.any()
    assert not get_masked(bdr, logits, tags).any()


def test_class_weights_disable_the_mask():
    logits, tags, _ = make_tags()
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags, weight=torch.tensor([1.0, 9, 9, 9]))
    assert not get_masked(bdr, logits, tags).any()


def test_class_weights_in_custom_loss_are_not_taken_for_noise():
    tags = (torch.rand(SAMPLE_COUNT, 60) < 0.03).long() * torch.randint(1, 3, (SAMPLE_COUNT, 60))
    tags[:, :10] = 3
    centers = torch.diag(torch.tensor([0, 2.5, 2.5, 8]))
    features = (centers[tags] + torch.randn(*tags.shape, 4)).mT
    # The optimal logits under balanced class weights, which omit the log-prior.
    logits = centers @ features - centers.square().sum(1, keepdim=True) / 2
    bdr = fastbdr.BDR(SAMPLE_COUNT)
    for _ in range(3):
        weights = bdr.weigh_positions(logits, tags, torch.arange(SAMPLE_COUNT))
        bdr.step()
    assert weights.all()


def test_training_recovers_omitted_entities():
    features, tags, is_wrong = make_tags(0.4)
    features, true_tags = features / 3 + 0.4 * torch.randn(features.shape), features.argmax(1)
    recalls = []
    for remove in False, True:
        torch.manual_seed(0)
        model, bdr = nn.Conv1d(4, 4, 1), fastbdr.BDR(SAMPLE_COUNT, remove=remove)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(8):
            for index in bdr.indices().split(10):
                optimizer.zero_grad()
                bdr.cross_entropy(model(features[index]), tags[index], index).backward()
                optimizer.step()
            bdr.step()
        recalls.append((model(features).argmax(1) == true_tags)[is_wrong].float().mean())
    assert recalls[1] > recalls[0] + 0.15


def test_minority_language_is_learned_beside_noisy_majority():
    true_tags = (10 * torch.rand(200) - 5).long().clamp(min=0)
    is_minority = (torch.arange(800) < 40)[:, None]
    words = torch.randint(100, (800, 12)) + 100 * is_minority
    tags = true_tags[words] * (is_minority | (torch.rand(words.shape) > 0.25))
    accuracies = []
    for remove in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(200, 32), nn.Linear(32, 5))
        optimizer, bdr = torch.optim.Adam(model.parameters(), 0.01), fastbdr.BDR(800, remove=remove)
        for _ in range(8):
            for index in bdr.indices().split(32):
                optimizer.zero_grad()
                bdr.cross_entropy(model(words[index]).mT, tags[index], index).backward()
                optimizer.step()
            bdr.step()
        accuracies.append((model(torch.arange(200)).argmax(1) == true_tags)[100:].float().mean())
    assert get_masked(bdr, model(words).mT, tags)[tags != true_tags[words]].float().mean() > 0.9
    assert accuracies[1] >= accuracies[0] - 0.03


@pytest.mark.parametrize("epoch_count", [1, 2])
def test_checkpoint_resumes_in_mid_epoch(epoch_count):
    logits, tags, is_wrong = make_tags()
    bdr = run_epochs(fastbdr.BDR(SAMPLE_COUNT), logits, tags, epoch_count)
    first, rest = bdr.indices().split(120)
    bdr.cross_entropy(logits[first], tags[first], first)
    resumed = fastbdr.BDR(SAMPLE_COUNT)
    resumed.load_state_dict(round_trip_state(bdr.state_dict()))
    assert torch.equal(
        *(run.cross_entropy(logits[rest], tags[rest], rest) for run in (bdr, resumed))
    )
    for run in bdr, resumed:
        run.step()
    assert torch.equal(resumed.scores, bdr.scores)
    assert resumed.get_token_issues() == bdr.get_token_issues()
    assert torch.equal(get_masked(resumed, logits, tags), is_wrong)


def test_compiled_loss_masks_and_records():
    logits, tags, is_wrong = make_tags()
    bdr, index = fastbdr.BDR(SAMPLE_COUNT), torch.arange(SAMPLE_COUNT)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compute_losses(logits):
        return bdr.cross_entropy(logits, tags, index, reduction="none")

    for _ in range(3):
        losses = compute_losses(logits.requires_grad_())
        bdr.step()
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert torch.equal((gradient == 0).all(1), is_wrong)


def test_report_highlights_tokens_and_pixels(tmp_path):
    path, (logits, tags, _) = tmp_path / "report.html", make_tags()
    samples = [{"input_ids": list(range(20 * i, 20 * i + 20))} for i in range(SAMPLE_COUNT)]
    bdr = run_epochs(fastbdr.BDR(samples), logits, tags)
    tokenizer = SimpleNamespace(decode=lambda ids: " ".join(f"<w{id}>" for id in ids))
    bdr.report(path, tokenizer=tokenizer)
    (issue,) = bdr.get_token_issues(1)
    assert f"<mark>&lt;w{20 * issue.index + issue.position}&gt;</mark>" in path.read_text()

    logits, tags, _ = make_tags(shape=(10, 20))
    bdr = run_epochs(fastbdr.BDR(torch.rand(SAMPLE_COUNT, 3, 10, 20)), logits, tags)
    bdr.report(path)
    row, column = bdr.get_token_issues(1)[0].position
    assert f'<mark style="left:{5 * column + 2.5}%;top:{10 * row + 5.0}%">' in path.read_text()


def test_report_aligns_shifted_targets(tmp_path):
    tokens = torch.arange(100, 106)[None]
    logits = 8.0 * F.one_hot(tokens[:, 1:].index_fill(1, torch.tensor(2), 7), 300).mT
    bdr = fastbdr.BDR([{"input_ids": tokens[0]}])
    bdr.observe(logits, tokens[:, 1:], [0])
    bdr.report(tmp_path / "report.html")
    assert "100 101 102 <mark>103</mark> 104" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("position", "expected"),
    [(1, "a<mark>b</mark> 日本"), *((i, "ab <mark>日</mark>本") for i in (3, 4, 5))],
)
def test_report_highlights_part_of_word_or_character(tmp_path, position, expected):
    tokens = torch.tensor([list("ab 日本".encode())])
    logits = 8.0 * F.one_hot(tokens.index_fill(1, torch.tensor(position), 7), 300).mT
    bdr = fastbdr.BDR([{"input_ids": tokens[0]}])
    bdr.observe(logits, tokens, [0])
    tokenizer = SimpleNamespace(decode=lambda ids: bytes(ids).decode(errors="replace"))
    bdr.report(tmp_path / "report.html", tokenizer=tokenizer)
    assert (tmp_path / "report.html").read_text().split('dir="auto">')[1].startswith(expected)


def test_two_ranks_match_one_process():
    run_on_two_ranks(__file__)


def check_rank():
    dist.init_process_group("gloo")
    logits, tags, is_wrong = make_tags()
    expected = run_epochs(fastbdr.BDR(SAMPLE_COUNT, seed=0), logits, tags)
    bdr = fastbdr.BDR(SAMPLE_COUNT, seed=0, process_group=dist.group.WORLD)
    run_epochs(bdr, logits, tags)
    assert torch.equal(bdr.scores, expected.scores)
    assert bdr.get_token_issues() == expected.get_token_issues()
    assert torch.equal(get_masked(bdr, logits, tags), is_wrong)
    dist.destroy_process_group()


if __name__ == "__main__":
    check_rank()
