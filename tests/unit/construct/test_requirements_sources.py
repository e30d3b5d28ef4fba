"""A requirements layer has the current packages, from the sources that the user configured."""

import hashlib
import os
import subprocess
import sys

import pytest

from tests.unit.construct.package_index import build_wheel, read_module, serve_indexes, synthesize_layer


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path, monkeypatch):
    """No setting of this machine applies, and a request for any host but loopback is refused."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HTTPS_PROXY", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setattr("resilient_stream_consumer.packaging.pip_config._UNIX_SYSTEM_PATH", tmp_path / "pip.conf")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))


@pytest.fixture
def server(tmp_path):
    with serve_indexes(tmp_path / "indexes") as index_server:
        yield index_server


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def bundle_layer(project):
    def synthesize(content="pricing", encoding="utf-8"):
        (project / "requirements.txt").write_text(content, encoding=encoding)
        return synthesize_layer(project / "requirements.txt")

    return synthesize


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def publish_locally(directory, source, **options):
    wheel = build_wheel(directory / "pricing", source, **options)
    write_file(wheel.with_name("index.html"), f'<a href="{wheel.name}">{wheel.name}</a>')
    return str(directory)


def add_password(url, password="s3cret"):
    return url.replace("://", f"://deployer:{password}@")


@pytest.mark.parametrize(
    "content",
    [
        "pricing @ {wheel_uri}",
        "{wheel_path} ; python_version >= '3'",
        "${{WHEEL_PATH}}",
        "--no-index\n--find-links {wheel_directory}\npricing==1.0",
        "--no-index\n--find-links {index_url}/pricing/\npricing==1.0",
        "--index-url {index_url}\npricing==1.0",
        "--index-url {index_uri}\npricing==1.0",
        "pricing @ {index_url}/pricing/pricing-1.0-py3-none-any.whl",
    ],
)
def test_a_rebuilt_wheel_of_the_same_version_changes_the_layer_and_its_hash(bundle_layer, server, monkeypatch, content):
    index_url = server.publish("private", "RATE = 1")
    [wheel] = server.directory.rglob("*.whl")
    write_file(wheel.with_name("index.html"), f'<a href="{wheel.name}">{wheel.name}</a>')
    monkeypatch.setenv("WHEEL_PATH", str(wheel))
    content = content.format(
        wheel_uri=wheel.as_uri(),
        wheel_path=wheel,
        wheel_directory=wheel.parent,
        index_url=index_url,
        index_uri=wheel.parents[1].as_uri(),
    )
    first = bundle_layer(content)

    server.publish("private", "RATE = 2")
    second = bundle_layer(content)

    assert (read_module(first), read_module(second)) == ("RATE = 1", "RATE = 2")
    assert first.name != second.name


def test_an_unpinned_requirement_gets_a_new_release(bundle_layer, server):
    content = f"--index-url {server.publish('private', 'old')}\npricing"
    assert read_module(bundle_layer(content)) == "old"

    server.publish("private", "new", version="2.0")

    assert read_module(bundle_layer(content)) == "new"


@pytest.mark.parametrize("line", ["-r pins.txt", "-c pins.txt", "-c {url}/pins.txt", ""])
def test_a_changed_included_file_changes_the_layer(bundle_layer, server, project, monkeypatch, line):
    server.publish("private", "1.0")
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.publish("private", "2.0", version="2.0"))
    if not line:
        monkeypatch.setenv("UV_CONSTRAINT", str(project / "pins.txt"))
    for version in ("1.0", "2.0"):
        for directory in (project, server.directory):
            write_file(directory / "pins.txt", f"pricing=={version}")

        assert read_module(bundle_layer(f"{line.format(url=server.url)}\npricing")) == version


@pytest.mark.parametrize(
    ("variable", "content"),
    [("PIP_INDEX_URL", "pricing"), ("UV_DEFAULT_INDEX", "pricing"), ("INDEX", "--index-url ${INDEX}\npricing")],
)
def test_a_changed_index_variable_changes_the_layer(bundle_layer, server, monkeypatch, variable, content):
    for index in ("first", "second"):
        monkeypatch.setenv(variable, server.publish(index, index))

        assert read_module(bundle_layer(content)) == index


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("HOME/.pip/pip.conf", "[global]\nindex-url = {url}"),
        ("XDG_CONFIG_HOME/pip/pip.conf", "[install]\nindex_url = {url}"),
        ("XDG_CONFIG_DIRS/pip/pip.conf", "[global]\nindex-url = {url}"),
        ("venv/pip.conf", "[global]\nextra-index-url =\n  {url}-empty\n  {url}"),
        ("project/uv.toml", 'index-url = "{url}"'),
        ("project/pyproject.toml", '[[tool.uv.index]]\nurl = "{url}"'),
    ],
)
def test_an_index_in_a_configuration_file_is_used(bundle_layer, server, tmp_path, path, text):
    write_file(tmp_path / path, text.format(url=server.publish("private", "private")))

    assert read_module(bundle_layer()) == "private"


def test_pips_settings_have_pips_precedence(bundle_layer, server, tmp_path, monkeypatch):
    def configure(path, section, index):
        return write_file(tmp_path / path, f"[{section}]\nindex-url = {server.publish(index, index)}")

    configure("XDG_CONFIG_DIRS/pip/pip.conf", "global", "system")
    configure("XDG_CONFIG_HOME/pip/pip.conf", "global", "user")
    assert read_module(bundle_layer()) == "user"
    monkeypatch.setenv("PIP_CONFIG_FILE", configure("ci.conf", "global", "named"))
    assert read_module(bundle_layer()) == "named"
    configure("venv/pip.conf", "install", "section")
    assert read_module(bundle_layer()) == "section"
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("variable", "variable"))
    assert read_module(bundle_layer()) == "variable"
    assert read_module(bundle_layer(f"-i {server.publish('file', 'file')}\npricing", encoding="utf-16")) == "file"


def test_pip_no_index_and_a_relative_find_links_are_used(bundle_layer, server, tmp_path, monkeypatch):
    build_wheel(tmp_path / "wheels", "local")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("public", "public", version="9.0"))
    monkeypatch.setenv("PIP_FIND_LINKS", "wheels")
    monkeypatch.setenv("PIP_NO_INDEX", "yes")

    assert read_module(bundle_layer()) == "local"


@pytest.mark.parametrize("is_private_first", [True, False])
@pytest.mark.parametrize(
    "template",
    [
        {"PIP_INDEX_URL": "{0}", "PIP_EXTRA_INDEX_URL": "{1}"},
        {"PIP_INDEX_URL": "{0}", "UV_DEFAULT_INDEX": "{1}"},
        {"UV_DEFAULT_INDEX": "{0}", "file": "--index-url {1}"},
        {"file": "--index-url {0}\n--extra-index-url {1}"},
    ],
    ids="+".join,
)
def test_two_indexes_are_both_used_and_must_not_conflict(bundle_layer, server, monkeypatch, template, is_private_first):
    urls = [server.publish("private", "private"), server.publish("public", "public", name="common")]
    settings = {name: text.format(*(urls if is_private_first else urls[::-1])) for name, text in template.items()}
    content = settings.pop("file", "") + "\npricing\ncommon"
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    layer = bundle_layer(content)
    assert (read_module(layer), read_module(layer, "common")) == ("private", "public")

    server.publish("public", "public")

    with pytest.raises(ValueError, match="configured indexes have different files for pricing\\."):
        bundle_layer(content)


def test_a_private_package_with_no_usable_wheel_is_not_taken_from_another_index(bundle_layer, server, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", server.publish("private", "private", tag="cp39-cp39-win_amd64"))
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("public", "public"))

    with pytest.raises(ValueError, match="needs a wheel"):
        bundle_layer()


def test_a_local_index_that_lacks_the_pinned_version_is_skipped(bundle_layer, server, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", publish_locally(tmp_path / "local", "local", version="0.9"))
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("remote", "remote"))

    assert read_module(bundle_layer("pricing==1.0")) == "remote"
    assert read_module(bundle_layer("pricing==0.9")) == "local"


def test_a_local_mirror_does_not_shadow_a_local_private_index(bundle_layer, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", publish_locally(tmp_path / "mirror", "public"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", publish_locally(tmp_path / "private", "private"))

    with pytest.raises(ValueError, match="different files for pricing"):
        bundle_layer()


@pytest.mark.parametrize("source", ["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "UV_INDEX", "--extra-index-url"])
def test_a_missing_local_source_is_rejected(bundle_layer, server, tmp_path, monkeypatch, source):
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("public", "public"))
    url, is_in_file = (tmp_path / "unmounted").as_uri(), source.startswith("--")
    if not is_in_file:
        monkeypatch.setenv(source, url)

    with pytest.raises(ValueError, match="unmounted, which does not exist"):
        bundle_layer(f"{source} {url}\npricing" if is_in_file else "pricing")


def test_a_lock_file_is_installed_from_its_own_urls(server, project, monkeypatch):
    wheel = build_wheel(project, "locked")
    hashes = f'{{ sha256 = "{hashlib.sha256(wheel.read_bytes()).hexdigest()}" }}'
    package = f'name = "pricing"\nversion = "1.0"\nwheels = [{{ url = "{wheel.as_uri()}", hashes = {hashes} }}]'
    write_file(project / "pylock.toml", f'lock-version = "1.0"\ncreated-by = "test"\n[[packages]]\n{package}')
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("public", "public"))

    assert read_module(synthesize_layer(project / "pylock.toml")) == "locked"


def test_a_package_of_an_explicit_uv_index_is_rejected_until_the_file_names_the_index(
    bundle_layer, server, project, monkeypatch
):
    url = server.publish("private", "private")
    sources = '[tool.uv.sources]\nPricing = { index = "ours" }\n'
    write_file(project / "pyproject.toml", f'{sources}[[tool.uv.index]]\nname = "ours"\nurl = "{url}"\nexplicit = true')
    monkeypatch.setenv("UV_DEFAULT_INDEX", server.publish("public", "public"))
    with pytest.raises(ValueError, match=r"assigns Pricing to the explicit index 'ours'.*--extra-index-url"):
        bundle_layer()

    monkeypatch.delenv("UV_DEFAULT_INDEX")

    assert read_module(bundle_layer(f"--extra-index-url {url}\npricing")) == "private"


def test_an_invalid_pyproject_is_rejected_because_uv_would_ignore_its_index(bundle_layer, server, project, monkeypatch):
    write_file(project / "pyproject.toml", f'[[tool.uv.index]]\nurl = "{server.publish("private", "private")}')
    monkeypatch.setenv("PIP_INDEX_URL", server.publish("public", "public"))

    with pytest.raises(ValueError, match=r"pyproject\.toml"):
        bundle_layer()


@pytest.mark.parametrize(
    ("variable", "content"),
    [
        ("PIP_INDEX_URL", "pricing"),
        ("PIP_EXTRA_INDEX_URL", "pricing"),
        ("INDEX", "--index-url {url}\npricing"),
        ("INDEX", "pricing @ ${{INDEX}}/pricing/pricing-1.0-py3-none-any.whl"),
    ],
)
def test_credentials_reach_no_command_line_and_no_file(bundle_layer, server, tmp_path, monkeypatch, variable, content):
    url = add_password(server.publish("secured-private", "private"))
    monkeypatch.setenv(variable, url)
    commands, run = [], subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: commands.append(command) or run(command, **options)
    )

    layer = bundle_layer(content.format(url=url))

    assert read_module(layer) == "private"
    assert commands
    assert "s3cret" not in str(commands)
    paths = [path for root in (layer.parent, tmp_path / "XDG_CACHE_HOME") for path in root.rglob("*")]
    assert [path for path in paths if path.is_file() and b"s3cret" in path.read_bytes()] == []
    assert not list(layer.rglob("direct_url.json"))


@pytest.mark.parametrize(
    "setting",
    [
        "index-url = http://deployer:wrong-s3cret@{address}/secured-private",
        "index-url = http://deployer:s3cret/with@marks@{address}/secured-private",
        "index-url = http://{address}/secured-s3cret-token/simple?token=s3cret",
        "find-links = http://{address}/secured-private?token=s3cret",
        "extra-index-url = deployer:s3cret@{address}/simple",
        "http://s3cret@example/simple\ns3cret",
    ],
)
def test_an_error_has_no_credentials(bundle_layer, server, tmp_path, setting):
    address = server.url.removeprefix("http://")
    write_file(tmp_path / "venv/pip.conf", f"[global]\n{setting.format(address=address)}")

    with pytest.raises(ValueError, match=r"^Shop: requirements is") as raised:
        bundle_layer()

    assert "s3cret" not in str(raised.value)
