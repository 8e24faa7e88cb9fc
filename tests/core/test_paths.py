import os
from urllib.parse import quote

import pytest

from distseg.core.paths import get_file_name, get_storage_location, redact_message, redact_url

URL = "https://user:hunter2@host:8443/a.tif?sig=hunter2&v=1"
ARCHIVE = "https://user:hunter2@host/a.zip?sig=hunter2"
REDACTIONS = {
    URL: "https://host:8443/a.tif",
    f"/vsicurl/{URL}": "/vsicurl/https://host:8443/a.tif",
    f"/vsicurl_streaming/{URL}": "/vsicurl_streaming/https://host:8443/a.tif",
    f"/vsicurl?cookie=hunter2&url={quote(URL, safe='')}": "/vsicurl/https://host:8443/a.tif",
    "/vsicurl?url=https://host/a.tif&header.Authorization=Bearer hunter2": "/vsicurl/https://host/a.tif",
    f"/vsizip/{{/vsicurl/{ARCHIVE}}}/a.tif": "/vsizip/{/vsicurl/https://host/a.zip}/a.tif",
    "/vsizip//vsicurl/ftp://user:hunter2@host/a.zip/a.tif": "/vsizip//vsicurl/ftp://host/a.zip/a.tif",
    f"zip+{ARCHIVE}!a.tif": "zip+https://host/a.zip!a.tif",
    f"zip://a.tif::{ARCHIVE}": "zip://a.tif::https://host/a.zip",
    f"simplecache::{URL}": "simplecache::https://host:8443/a.tif",
    f'NETCDF:"/vsicurl/{URL}":band': 'NETCDF:"/vsicurl/https://host:8443/a.tif":band',
    "s3://key:a/hunter2+@bucket/a.tif": "s3://bucket/a.tif",
    "https://user:p@ss#?hunter2@host/a.tif": "https://host/a.tif",
    "https://hunter2@host/a.tif#hunter2": "https://host/a.tif",
    "https://host/a.tif?email=a@b.org&sig=hunter2": "https://host/a.tif",
}


@pytest.mark.parametrize("path", REDACTIONS)
def test_redact_url_removes_credentials_in_every_spelling(path):
    assert redact_url(path) == REDACTIONS[path]
    assert redact_message(f"Cannot open '{path}': 403", path) == f"Cannot open '{REDACTIONS[path]}': 403"


@pytest.mark.parametrize("path", ["a?b#c@d.tif", "http://host:80/a@2x.tif", "http://[::1]:80/a@2x.tif", "/vsis3/b/a"])
def test_redact_url_keeps_paths_without_credentials(path):
    assert redact_url(path) == path


@pytest.mark.parametrize("message", ["a.tif?sig=hunter2&v=1, band 1: failed", "bad password 'hunter2'", quote(URL)])
def test_redact_message_removes_fragments_of_the_path(message):
    assert "hunter2" not in redact_message(message, URL)


def test_redact_message_redacts_redirect_targets():
    assert redact_message("403, url='https://cdn/a?sig=other'.", URL) == "403, url='https://cdn/a'."


def test_get_file_name_ignores_query_and_options():
    assert get_file_name(f"/vsicurl?url={quote(URL, safe='')}&cookie=a/b") == get_file_name(URL) == "a.tif"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (f"/vsicurl?url={quote(URL, safe='')}", URL),
        (f"/vsizip/{{/vsicurl/{ARCHIVE}}}/a.tif", ARCHIVE),
        (f"zip://a.tif::{ARCHIVE}", ARCHIVE),
        ("/vsizip//vsis3/bucket/a.zip/b/a.tif", "s3://bucket/a.zip"),
        ("/vsizip/vsis3/bucket/a.zip/a.tif", "s3://bucket/a.zip"),
        ("zip+s3://bucket/a.zip!a.tif", "s3://bucket/a.zip"),
        ("/vsizip/a.zip/a.tif", "a.zip"),
        ("zip://a.zip!a.tif", "a.zip"),
        ('NETCDF:"a.nc":band', "a.nc"),
        ("netcdf:a.nc:band", "a.nc"),
        ("file:///data/a.tif", "/data/a.tif"),
    ],
)
def test_get_storage_location_finds_the_containing_file(path, expected):
    assert get_storage_location(path) == (expected if "://" in expected else os.path.abspath(expected))
