"""Prints roc-validator's issues as JSON. Runs in `.tools/validator`, offline.

The validator's cache is first filled with the JSON-LD context that rocrate ships.
"""

import io
import json
import sys
import tempfile
from importlib.resources import files

import requests
import requests_cache
import urllib3
from rocrate_validator import models, services

CONTEXT = "https://w3id.org/ro/crate/1.1/context"


class BundledContextAdapter(requests.adapters.HTTPAdapter):
    def send(self, request, **options):
        content = io.BytesIO(files("rocrate").joinpath("data/ro-crate.jsonld").read_bytes())
        headers = {"Content-Type": "application/ld+json"}
        raw = urllib3.HTTPResponse(
            content, headers, status=200, preload_content=False, request_url=request.url
        )
        return self.build_response(request, raw)


def validate_crate(directory, cache_path):
    with requests_cache.CachedSession(cache_path, backend="sqlite") as session:
        session.mount("https://", BundledContextAdapter())
        session.get(CONTEXT)
    settings = models.ValidationSettings(
        rocrate_uri=directory,
        profile_identifier="process-run-crate",
        requirement_severity=models.Severity.REQUIRED,
        offline=True,
        cache_path=cache_path,
    )
    result = services.validate(settings)
    return {"passed": result.passed(), "issues": [issue.message for issue in result.get_issues()]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(
            json.dumps(
                [
                    validate_crate(directory, f"{temporary_directory}/cache")
                    for directory in sys.argv[1:]
                ]
            )
        )
