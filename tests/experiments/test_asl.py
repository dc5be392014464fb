from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from fastbdr.audit.images import list_images, read_image
from fastbdr.errors import InputError
from fastbdr.experiments import vgg_features
from fastbdr.experiments.vgg_features import FeatureStore, StoredFeatures


def test_quick_study_trains_and_scores_every_image(run_study, data_directory):
    results = run_study("asl --quick --data", data_directory)
    table = results.tables["With early stopping"]
    assert table["columns"] == ["", "published", "plain", "every 4", "every 2", "Auto"]
    for optimizer in ("Adam", "SGD"):
        assert results.runs[optimizer, "plain", 0]["metrics"]["accuracy_on_all"] > 0.8
    assert len(results.suspects) == 290
    assert all(row["id"].startswith(f"{row['label']}/") for row in results.suspects)


@pytest.fixture
def image_paths(tmp_path):
    generator, paths = np.random.default_rng(0), []
    for channel, name in enumerate(["red", "<green>"]):
        (tmp_path / "own" / name).mkdir(parents=True)
        for number in range(6):
            pixels = generator.integers(0, 60, (30, 40, 3), np.uint8)
            pixels[..., channel] += 190
            paths.append(tmp_path / "own" / name / f"{number}.png")
            Image.fromarray(pixels).save(paths[-1])
    return paths


@pytest.fixture
def store(tmp_path):
    with closing(FeatureStore(tmp_path / "features.sqlite")) as store:
        yield store


@pytest.fixture
def opened_paths(monkeypatch):
    """The paths that feature extraction has opened."""
    paths = []
    monkeypatch.setattr(
        vgg_features, "read_image", lambda path, size: paths.append(path) or read_image(path, size)
    )
    return paths


def test_unreadable_files_are_reported_and_skipped(run_study, image_paths, capsys):
    directory = image_paths[0].parent
    (directory / "cut.png").write_bytes(image_paths[0].read_bytes()[:200])
    (directory / "gone.jpg").symlink_to("nowhere")
    (directory / ".DS_Store").touch()
    results = run_study(
        "asl --epochs 2 --seeds 1 --only adam --policy auto --data", directory.parent
    )
    skipped = [line for line in capsys.readouterr().err.splitlines() if "Skipped" in line]
    assert ["cut.png" in skipped[0], "gone.jpg" in skipped[1], len(skipped)] == [True, True, 2]
    assert {directory.parent / row["id"] for row in results.suspects if row["score"]} == set(
        image_paths
    )
    assert "12 images in 2 classes, and 2 unreadable" in results.page
    assert results.page.count("<img") >= 12
    assert "<green>" not in results.page


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


@pytest.mark.parametrize(
    ("parts", "expected_hint"),
    [
        (["train", "train", "val"], "train"),
        (["asl_alphabet_test", "asl_alphabet_train", "asl_alphabet_train"], "asl_alphabet_train"),
        (["unpacked", "unpacked"], "unpacked"),
    ],
)
def test_list_images_rejects_parent_of_class_directory(tmp_path, parts, expected_hint):
    create_files(tmp_path, *(f"{part}/class {i}/1.jpg" for i, part in enumerate(parts)))
    with pytest.raises(InputError, match=f"such as .*/{expected_hint}$"):
        list_images(tmp_path)


def test_list_images_accepts_class_named_train(tmp_path):
    image_paths = create_files(tmp_path, "bus/2020/1.jpg", "train/2020/1.jpg")
    assert list_images(tmp_path) == image_paths


@pytest.mark.parametrize("out", [".", "results/asl"])
def test_list_images_excludes_system_and_output_files(tmp_path, out):
    image_paths = create_files(tmp_path, "a/1.jpg", "b/1.jpg")
    create_files(tmp_path, "a/@eaDir/1.jpg/small.jpg", ".trash/1.jpg")
    create_files(tmp_path / out, "report.html", "earlier/1/report.html")
    assert list_images(tmp_path, tmp_path / out) == image_paths


def test_subsample_excludes_sidecar_files(tmp_path):
    create_files(
        tmp_path, *(f"{c}/{i}.{end}" for c in "ab" for i in range(4) for end in ("AAE", "JPG"))
    )
    assert [path.name for path in list_images(tmp_path, max_per_class=2)] == ["0.JPG", "2.JPG"] * 2


def test_directory_symlink_is_reported_and_skipped(store, tmp_path, image_paths, capsys):
    (image_paths[0].parent / "more").symlink_to(tmp_path)
    assert set(store.update(list_images(tmp_path / "own"))) == set(image_paths)
    assert "more: not a regular file" in capsys.readouterr().err


def test_only_modified_image_is_extracted_again(store, image_paths, opened_paths):
    store.update(image_paths)
    before = store.read(image_paths)
    opened_paths.clear()
    image_paths[0].write_bytes(image_paths[-1].read_bytes())
    store.update(image_paths)
    assert opened_paths == image_paths[:1]
    torch.testing.assert_close(
        store.read(image_paths), before[[-1, *range(1, 12)]], atol=1e-3, rtol=0
    )


def test_interrupted_extraction_resumes(store, image_paths, opened_paths, monkeypatch, tmp_path):
    def interrupt(path, size):
        if path == image_paths[9]:
            raise KeyboardInterrupt
        return read_image(path, size)

    monkeypatch.setattr(vgg_features, "_BATCH_SIZE", 4)
    with monkeypatch.context() as patch:
        patch.setattr(vgg_features, "read_image", interrupt)
        with pytest.raises(KeyboardInterrupt):
            store.update(image_paths)
    with closing(FeatureStore(tmp_path / "features.sqlite")) as reopened:
        assert reopened.update(image_paths) == image_paths
    assert opened_paths == image_paths[8:]


def test_features_match_torchvision_vgg16(store, image_paths):
    from torchvision.transforms.functional import normalize, to_tensor

    store.update(image_paths)
    images = torch.stack([to_tensor(read_image(path, 64).copy()) for path in image_paths])
    images = normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    maps = vgg_features._load_vgg16()(images).detach()
    maps = (maps - maps.mean(0)) / (maps - maps.mean(0)).std()
    expected = torch.nn.AdaptiveAvgPool2d(7)(maps).permute(0, 2, 3, 1).reshape(12, 25_088)
    indices = torch.arange(12)
    torch.testing.assert_close(
        StoredFeatures(store, image_paths, indices)(indices), expected, atol=1e-3, rtol=0
    )


def test_failed_download_raises_input_error(store, image_paths, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(InputError, match=r"cannot download .*check the connection"):
        store.update(image_paths)


def test_feature_store_does_not_overwrite_other_file(image_paths):
    before = image_paths[0].read_bytes()
    with pytest.raises(InputError, match="--features must be a writable SQLite database"):
        FeatureStore(image_paths[0])
    assert image_paths[0].read_bytes() == before


def test_read_image_handles_orientation_cmyk_depth_and_alpha(tmp_path):
    ramp = np.linspace(0, 1, 64)[None].repeat(64, 0)
    grey = Image.fromarray((ramp * 255).astype(np.uint8))
    rotated = Image.Exif()
    rotated[0x0112] = 3  # upside down
    grey.rotate(180).save(tmp_path / "rotated.jpg", exif=rotated)
    grey.convert("CMYK").save(tmp_path / "cmyk.jpg")
    Image.fromarray((ramp * 65535).astype(np.uint16)).save(tmp_path / "deep.png")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_image(path, 64)[..., 0], ramp * 255, atol=4)
    Image.merge("LA", [Image.new("L", (64, 64)), grey]).save(tmp_path / "ink.png")
    np.testing.assert_allclose(
        read_image(tmp_path / "ink.png", 64)[..., 0], 128 - ramp * 128, atol=2
    )
