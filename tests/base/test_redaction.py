import sys

import pytest

from pipelines.base.errors import RiskheadsError, UsageError, first_line
from pipelines.base.redaction import has_credentials, redact, redact_urls
from tests.support import at

URLS = {
    "http://me:SECRET@host:5000/x": "http://***@host:5000/x",
    "http://me@corp:SECRET@host": "http://***@host",
    "http://me:a/SECRET#b@c?d@host": "http://***@host",
    "http://me%40corp%3ASECRET%40host": "http://***@host",
    "https://SECRET@host": "https://***@host",
    "postgresql+psycopg2://me:SECRET@db/mlflow?sslmode=require": "postgresql+psycopg2://***@db/mlflow?sslmode=require",
    "mysql://db/mlflow?charset=utf8&passwd=SECRET": "mysql://db/mlflow?charset=utf8&passwd=***",
    "http://host/?flag&X-Amz-Signature=SECRET&k=SECRET": "http://host/?flag&X-Amz-Signature=***&k=***",
    "http://host/#access_token=SECRET": "http://host/#access_token=***",
    "http://host/?SECRET": "http://host/?***",
    "s3://bucket/data?endpoint_override=me%3ASECRET%40host": "s3://bucket/data?endpoint_override=***",
    "http%3A%2F%2Fme%3ASECRET%40host%2F%3Ftoken%3DSECRET": "http%3A%2F%2F***@host%2F%3Ftoken%3D***",
}


@pytest.mark.parametrize(("url", "shown"), URLS.items())
def test_credentials_in_a_url(url, shown):
    assert has_credentials(url)
    assert RiskheadsError(f"Can't reach '{url}'. Why?").problem == f"Can't reach '{shown}'. Why?"
    assert redact_urls({"models": [{"backbone": url, "rows": 3}]}) == {"models": [{"backbone": shown, "rows": 3}]}


def test_a_message_is_not_cut_short_inside_a_secret():
    assert first_line(OSError(f"http://me:{'SECRET' * 100}@host failed\nmore")) == "http://***@host failed"


def test_pieces_of_a_url():
    assert redact("with url: /?token=SECRET/api/2.0 (Caused by") == "with url: /?token=*** (Caused by"
    assert redact("No adapter for 'me:SECRET@host:5000'") == "No adapter for '***@host:5000'"


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/day=1/part-?.parquet?region=eu-west-1&endpoint_override=http://127.0.0.1:9000",
        "s3://bucket/me@corp/data",
        "fraud@champion, models:/fraud@champion and /data/R&D=1/a:b@c",
        "http://127.0.0.1:5000 is down. Did you mean train.lr=0.1?",
    ],
)
def test_other_text_is_left_alone(text):
    assert (redact(text), has_credentials(text)) == (text, False)


def test_the_secrets_that_we_were_given_are_hidden_in_any_text(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "a token\n")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "pass/word")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "postgresql://me:first half@second-half@db")
    monkeypatch.setattr(sys, "argv", ["riskheads", "submit", "--address=http://head?key=open%20sesame"])
    said = "Bearer a token; pass%2Fword; no host second-half; first half; open sesame"
    assert redact(said) == "Bearer ***; ***; no host ***; ***; ***"


@pytest.mark.parametrize(
    "uri",
    [
        "s3://bucket/data?region=eu-west-1&secret_key=SECRET",
        "s3://bucket/data?X-Amz-Signature=SECRET",
        "s3://bucket/data?endpoint_override=http://me:SECRET@host",
        "s3://key%3ASECRET%40bucket/data",
        "S3://key:SECRET@bucket/data",
    ],
)
def test_a_path_with_credentials_is_refused(uri):
    with pytest.raises(UsageError, match="credentials") as refusal:
        at(uri)
    assert "SECRET" not in str(refusal.value)
