"""cluster.yaml and the docs stay true."""

import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import typer.main
import yaml

from heads.catalog import HEADS
from pipelines.base.settings import field_names
from pipelines.cli.main import app
from pipelines.demo import driver as demo
from pipelines.nightly.config import ModelNight, NightlyConfig, Retrain
from pipelines.training.settings import TrainSettings, train_config
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def parse(words):
    given = COMMANDS[words[0]].make_context(words[0], words[1:]).params
    return parse(list(given["command"])) if words[0] == "submit" else words[0]


def test_cluster_yaml_fits_rays_schema_and_is_closed():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    schema = Path(find_spec("ray").origin).with_name("autoscaler") / "ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    setup, start = (" ".join(config[key]) for key in ("setup_commands", "head_start_ray_commands"))
    assert ("--dashboard-host=127.0.0.1" in start, "RAY_AUTH_MODE=token" in setup) == (True, True)
    assert f"RISKHEADS_MAX_GPUS={config['max_workers']} " in setup
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
    assert all((ROOT / local).exists() for local in config["file_mounts"].values() if "auth_token" not in local)


def test_every_documented_command_parses():
    text = "\n".join(
        block for page in PAGES for language in ("sh", "crontab", "python") for block in blocks(language, page)
    )
    lines = re.findall(
        r'(?:^\s*|&& |bin/|command=")riskheads ([^>"\n]*)', text.replace("{{ ds }}", "2027-01-01"), re.MULTILINE
    )
    [cron_job] = map(yaml.safe_load, blocks("yaml", "docs/clusters.md"))
    in_pod = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]["command"][1:]
    found = {parse(words) for words in [in_pod, *(shlex.split(line, comments=True) for line in lines)]}
    assert found >= {"import", "train", "register", "evaluate", "promote", "rollback", "score", "nightly"}


def test_documented_configs_load(tmp_path):
    file = tmp_path / "config.yaml"
    for text in (demo.NIGHTLY, *blocks("yaml", "docs/nightly.md")):
        file.write_text(text)
        assert [model.name for model in NightlyConfig.read(file).models] == ["dashcam", "fraud"]
    file.write_text(*blocks("yaml", "docs/monitoring.md"))
    assert NightlyConfig.read(file).models[0].shadow
    file.write_text(*blocks("yaml", "docs/configuration.md"))
    assert train_config(file, {}).train.lr == 3e-4


def test_every_setting_is_documented():
    sections = {"train.": TrainSettings, "": ModelNight, "retrain.": Retrain}
    keys = [prefix + name for prefix, model in sections.items() for name in field_names(model)]
    keys += [f"head.{name}" for head in HEADS.values() for name in head.setting_names()]
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in keys if f"`{key}" not in page] == []


def test_the_snippets_on_caches_and_heads_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writing, using = ({}, {})
    for block, names in zip(blocks("python", "docs/python.md")[2:], (writing, using), strict=True):
        exec(block, names)
    assert (writing["writer"].rows_written, using["scores"].shape) == (2, (2,))


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    files = [str(file) for folder in ("heads", "pipelines", "tests") for file in (ROOT / folder).rglob("*.py")]
    assert (len(names) > 30, [name for name in names if not any(file.endswith(f"/{name}") for file in files)]) == (
        True,
        [],
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()
