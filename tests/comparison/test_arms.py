"""Which runs are compared with which, under what labels, and when there is no outcome."""

import itertools
import json
from copy import deepcopy

import numpy as np
import pytest

from tests.commands import record, rows, train
from vitmask.comparison.best_of import keep_best
from vitmask.comparison.runs import load_runs
from vitmask.comparison.verdicts import compare
from vitmask.errors import RunError

SEEDS = range(3)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A real sweep whose first value is neither the first by name nor the default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitmask.cli.train.compare", lambda *_: None)
        return train(tmp_path_factory.mktemp("sweep"), "-m", "model.depth=1", "model.qk_norm=true,false")


@pytest.fixture
def make(sweep, tmp_path):
    """Write an arm like a real run, with other keys. Each call is the next job of a sweep."""
    real, jobs = next(sweep.glob("*=False")), itertools.count(1)
    original, probes = record(real), (real / "probes.jsonl").read_text()
    *steps, last = rows(real)
    del original["config"]["model"]["qk_norm"]

    def arm(name="sdpa", keys=(), top1=(80.0, 81.0, 79.0), *, seeds=SEEDS, loss=None, data=(), **changes):
        job = next(jobs)
        for seed in seeds:
            about = deepcopy(original) | {"job": job} | changes
            about["data"] |= dict(data)
            about["config"] |= {"seed": seed, "attention": {"name": name}}
            for key, value in dict(keys).items():
                section, _, rest = key.partition(".")
                about["config"][section][rest] = value
            final = {"val/top1": top1[seed], "val/count": 10_000, "val/loss": loss[seed] if loss else 1.0}
            (folder := tmp_path / f"{job}-{seed}").mkdir()
            (folder / "run.json").write_text(json.dumps(about))
            (folder / "probes.jsonl").write_text(probes)
            (folder / "metrics.jsonl").write_text(
                "".join(f"{json.dumps(row)}\n" for row in (*steps, last | final))
            )

    return arm


def verdicts(folder, **options):
    return {verdict.name: verdict for verdict in compare([folder], **options).verdicts}


def outcomes(folder, **options):
    return {name: verdict.outcome for name, verdict in verdicts(folder, **options).items()}


def test_the_first_swept_value_is_the_baseline(sweep):
    assert outcomes(sweep) == {"model.qk_norm=true": "baseline", "model.qk_norm=false": "inconclusive"}
    found = verdicts(sweep, baseline="model.qk_norm=False")["model.qk_norm=true"]
    assert (found.group.changes(found.arm), found.answer) == (["model.qk_norm"], "variant")
    with pytest.raises(RunError, match=r"No arm is called gated\. .* model\.qk_norm=true"):
        compare([sweep], baseline="gated")


def test_several_changes_at_once(make, tmp_path):
    make("rope", {"model.pos_embed": "none"}, (83.0, 84.1, 82.0)), make("stock")
    assert outcomes(tmp_path) == {"stock": "baseline", "rope model.pos_embed=none": "better"}
    assert outcomes(tmp_path, baseline="rope")["stock"] == "worse"


def test_a_choice_stands_for_the_keys_that_it_sets(make, tmp_path):
    for name in ("sdpa", "gated"):
        make(name, command=["vitmask", "train", "augment=none"])
        make(name, {"augment.pad": 4, "augment.flip": 0.5}, command=["vitmask", "train", "augment=crop_flip"])
    assert verdicts(tmp_path)["gated (augment=crop_flip)"].baseline.name == "sdpa (augment=crop_flip)"
    found = verdicts(tmp_path, baseline="sdpa augment=none")["gated augment=crop_flip"]
    assert found.baseline.name == "sdpa augment=none"
    assert found.group.changes(found.arm) == ["augment.flip", "augment.pad"]


def test_in_an_ablation_each_arm_is_named_by_its_own_change(make, tmp_path):
    for key, value in {"optim.lr": 0.1, "augment.flip": 0.5}.items():
        make(keys={key: value}, command=["vitmask", "train", f"{key}={value}"], job=1)
    make(job=1)
    others = {"optim.lr=0.1": "variant", "augment.flip=0.5": "variant"}
    assert {name: each.answer for name, each in verdicts(tmp_path).items()} == {"sdpa": "baseline"} | others
    make("reference")
    found = verdicts(tmp_path)
    assert (found["reference"].answer, found["sdpa optim.lr=0.1"].baseline.name) == ("luck", "sdpa")


@pytest.mark.parametrize(
    "lines", [[("sdpa", {}), ("gated", {})], [("sdpa", {}), ("sdpa", {"model.qk_norm": True})]]
)
def test_beside_a_number_arms_are_compared_at_each_value(lines, make, tmp_path):
    for (name, keys), rate in itertools.product(lines, (0.004, 0.0005, 1e-5)):
        make(name, keys | {"optim.lr": rate})
    found, other = compare([tmp_path]), "model.qk_norm=true" if lines[1][1] else "gated"
    assert [group.title for group in found.groups] == ["optim.lr=1e-05", "optim.lr=0.0005", "optim.lr=0.004"]
    assert all(list(group.arms) == ["sdpa", other] for group in found.groups)
    drawn = {label: [point.value for point in line] for label, line in found.series["optim.lr"].items()}
    assert drawn == dict.fromkeys(["sdpa", other], [1e-5, 0.0005, 0.004])  # noqa: RUF024
    (group,) = compare([tmp_path], baseline="sdpa optim.lr=5e-4").groups
    assert (len(group.arms), "optim.lr=0.0005" in group.baseline) == (6, True)


def test_a_number_alone_makes_arms_as_does_one_that_the_baseline_lacks(make, tmp_path):
    make(keys={"optim.lr": 0.2}), make(keys={"optim.lr": 0.1}, top1=(70.0, 71.1, 69.0))
    assert outcomes(tmp_path) == {"optim.lr=0.2": "baseline", "optim.lr=0.1": "worse"}
    assert list(compare([tmp_path]).series["optim.lr"]) == ["sdpa"]
    make("gated", {"optim.lr": 0.3})
    assert verdicts(tmp_path)["gated optim.lr=0.3"].baseline.name == "sdpa optim.lr=0.2"


def test_changes_made_one_at_a_time_share_the_plainest_baseline(make, tmp_path):
    make(keys={"model.mlp_ratio": 2}, job=1), make(job=1), make(keys={"optim.lr": 0.1}), make("gated")
    (group,) = compare([tmp_path]).groups
    assert (len(group.arms), group.baseline) == (4, "sdpa optim.lr=0.002")


def test_a_key_that_goes_with_the_seed_keeps_the_pairs(make, tmp_path):
    for name, seed in itertools.product(("sdpa", "gated"), SEEDS):
        make(name, {"model.weights": f"/runs/seed{seed}"}, seeds=[seed])
    assert verdicts(tmp_path)["gated (model.weights=seed2)"].seeds == [2]
    assert not compare([tmp_path]).omissions


def test_a_key_that_should_not_matter_counts_only_where_nothing_else_differs(make, tmp_path):
    make(), make("reference", {"trainer.compile": True})
    assert outcomes(tmp_path).keys() == {"sdpa", "reference"}
    make(keys={"trainer.compile": True})
    found = verdicts(tmp_path)["sdpa trainer.compile=true"]
    assert (found.evidence.answer, found.outcome) == ("luck", "equivalent")


def test_a_gap_that_is_more_than_luck_is_not_called_luck(make, tmp_path):
    make(), make("reference", top1=(73.0, 74.1, 72.0))
    found = verdicts(tmp_path)["reference"]
    assert (found.answer, found.outcome) == ("unknown", "worse")


def test_the_seeds_that_a_baseline_survived_give_no_outcome(make, tmp_path):
    make(seeds=[0, 1]), make("gated")
    assert outcomes(tmp_path, margin=2)["gated"] == "equivalent"
    make(seeds=[2], status="failed", non_finite={"layer": None, "step": 3, "remedy": "lower the rate"})
    assert outcomes(tmp_path, margin=2)["gated"] == "inconclusive"


def test_a_path_counts_by_what_it_holds(make, tmp_path):
    make(keys={"data.root": "/a/cats"}, seeds=[0]), make(keys={"data.root": "/b/cats"}, seeds=[1, 2])
    assert verdicts(tmp_path)["sdpa"].seeds == [0, 1, 2]


@pytest.mark.parametrize(("val", "obstacle"), [("same", None), ("other", "other images")])
def test_other_training_images_are_a_change_and_other_validation_images_give_no_outcome(
    val, obstacle, make, tmp_path
):
    make(keys={"data.root": "/data/few"}, data={"fingerprint": {"train": "few", "val": "same"}})
    make(
        "sdpa",
        {"data.root": "/data/all"},
        (85.0, 86.1, 84.0),
        data={"fingerprint": {"train": "all", "val": val}},
    )
    found = verdicts(tmp_path)["data.root=all"]
    assert (found.obstacle, found.outcome) == (obstacle, "inconclusive" if obstacle else "better")
    assert (found.top1 is None, found.can_settle) == (bool(obstacle), False)


@pytest.mark.parametrize("other", [{"backend_version": "0.2"}, {"model_source": "edited"}])
def test_seeds_of_another_computation_are_not_pooled(other, make, tmp_path):
    (
        make(),
        make("gated", seeds=[0], model_source="first"),
        make("gated", seeds=[1, 2], **{"model_source": "first"} | other),
    )
    assert sorted(each.seeds for name, each in verdicts(tmp_path).items() if "gated" in name) == [[0], [1, 2]]


@pytest.mark.parametrize("names", [("stock", "sdpa_mine"), ("reference", "sdpa_mine"), ("stock_vit", "mine")])
def test_a_name_that_only_begins_like_a_usual_baseline_comes_after_those(names, make, tmp_path):
    make(names[1]), make(names[0])
    assert compare([tmp_path]).baseline == names[0]


@pytest.mark.parametrize(
    ("top1", "outcome"), [((95.0, 95.1, 95.0), "inconclusive"), ((97.0, 97.1, 97.0), "equivalent")]
)
def test_always_naming_the_largest_class_is_no_learning(top1, outcome, make, tmp_path):
    for name in ("sdpa", "gated"):
        make(name, top1=top1, data={"classes": 2, "largest_class": 0.95})
    assert outcomes(tmp_path)["gated"] == outcome


def test_without_that_share_a_score_that_never_moves_shows_it(make, tmp_path):
    for name in ("sdpa", "gated"):
        make(name, top1=[95.0] * 3, data={"classes": None, "largest_class": None})
    for log in tmp_path.glob("*/metrics.jsonl"):
        log.write_text(json.dumps({"step": 0, "val/top1": 95.0}) + "\n" + log.read_text())
    assert verdicts(tmp_path)["gated"].obstacle == "nothing learned"


@pytest.mark.parametrize(("loss", "found"), [((0.9, 0.91, 0.9), "better"), ((0.9, 1.1, 0.95), None)])
def test_the_loss_may_tell_where_top1_cannot(loss, found, make, tmp_path):
    make(), make("gated", top1=(81.0, 80.5, 79.4), loss=loss)
    gated = verdicts(tmp_path)["gated"]
    assert (gated.outcome, gated.loss_outcome) == ("inconclusive", found)


def test_an_erratic_or_a_variant_arm_does_not_blur_the_others(make, tmp_path):
    make(), make("reference", top1=(80.0, 81.02, 79.0))
    (
        make(keys={"optim.lr": 0.004}, top1=(83.0, 84.3, 81.9)),
        make(keys={"optim.lr": 0.1}, top1=(20.0, 60.0, 45.0)),
    )
    found = outcomes(tmp_path, baseline="sdpa optim.lr=0.002")
    assert (found["reference optim.lr=0.002"], found["sdpa optim.lr=0.004"]) == ("equivalent", "better")


def test_best_of_does_not_flatter_the_arm_with_more_tries(make, tmp_path):
    make("sdpa")
    for rate in range(1, 9):
        make("gated", {"optim.lr": rate})
    (runs, _), rng, gaps = load_runs([tmp_path]), np.random.default_rng(0), []
    for _ in range(40):
        for run in runs:
            run.final["val/top1"] = rng.normal(80)
        kept, _ = keep_best(runs, "optim.lr")
        gaps.append(np.mean([run.final["val/top1"] - 80 for run in kept if run.title == "gated"]))
    assert abs(np.mean(gaps)) < 0.35  # choosing on the same seeds would give 0.8
