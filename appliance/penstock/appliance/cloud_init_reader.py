"""A program that passes user data through cloud-init's own reader and schema, and applies nothing.

cloud-init is no PyPI package, so the system's Python runs this. It reads the user data from its
input and prints JSON. Its arguments are a name for the data, the meta-data's file, and more folders
of modules. It fetches no URL and runs none of the data's code.
"""

import json
import logging
import resource
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any

NOT_INSTALLED = 3
_MOST_MEMORY_BYTES = 1 << 30
_SCRIPTS = ("text/x-shellscript", "text/cloud-boothook")


def _unpack(user_data: bytes, source: str, meta_data: Path, folder: Path) -> dict[str, Any]:
    """Do as cloud-init's `Init.consume_data` does, for the parts that hold configuration."""
    handlers, util = import_module("cloudinit.handlers"), import_module("cloudinit.util")
    bounds = import_module("penstock.appliance.yaml_bounds")
    found: dict[str, Any] = {"parts": [], "problems": [], "unchecked": []}
    log = BufferingHandler(sys.maxsize)
    logging.basicConfig(handlers=[log], level=logging.WARNING, force=True)

    def place(name: str = "") -> str:
        return str(folder / name)

    paths = SimpleNamespace(get_ipath=place, get_ipath_cur=place, get_cpath=place)
    merger = import_module("cloudinit.handlers.cloud_config").CloudConfigPartHandler(paths)
    reader = import_module("cloudinit.user_data").UserDataProcessor(paths)
    reader._do_include = lambda *_: found["unchecked"].append("what #include names")

    def take(_data: None, name: str, payload: Any, headers: dict[str, str]) -> None:
        kind = headers["Content-Type"]
        if kind == "text/jinja2":
            # The blank line stands for the template's first, so that line numbers hold.
            payload = "\n" + (_render(payload, name, meta_data) or "")
            kind = handlers.type_from_starts_with(payload, kind)
        if kind in merger.list_types():
            bounds.check(payload, source)
            found["parts"].append({"name": name, "text": util.decode_binary(payload)})
            merger.handle_part(None, kind, name, payload, None, headers)
        elif kind == "text/part-handler":
            found["unchecked"].append(f"the part handler {name}")
        elif payload.strip() and not kind.startswith(_SCRIPTS):
            found["problems"].append(f"it ignores {name}; make #cloud-config its first line")

    handlers.walk(reader.process(user_data), take, None)
    handlers.call_end(merger, None, None)
    for message in dict.fromkeys(record.getMessage() for record in log.buffer):
        if "jinja template variables" in message:
            found["unchecked"].append(f"the value of {message.rpartition(': ')[2]}")
        elif "empty cloud config" not in message:
            found["problems"].append(" ".join(message.split()))
    return found | {"merged": Path(merger.cloud_fn).read_text(encoding="utf-8")}


def _render(template: str, name: str, meta_data: Path) -> Any:
    jinja2, sandbox = import_module("jinja2"), import_module("jinja2.sandbox")
    jinja2.Template.environment_class = sandbox.SandboxedEnvironment
    load = import_module("cloudinit.util").load_yaml
    known = load(meta_data.read_bytes(), {}) if meta_data.is_file() else {}
    standard = {key: known[key] for key in ("instance-id", "local-hostname") if key in known}
    variables = {"v1": standard, "ds": {"meta_data": known}}
    templates = import_module("cloudinit.handlers.jinja_template")
    return templates.render_jinja_payload(template, name, variables)


def _validate(merged: str) -> dict[str, Any]:
    schemas = import_module("cloudinit.config.schema")
    schema, (validator, formats) = schemas.get_schema(), schemas.get_jsonschema_validator()
    config = import_module("cloudinit.util").load_yaml(merged, {})
    invalid = [
        _explain(error, schemas.SchemaDeprecationError)
        for error in validator(schema, format_checker=formats()).iter_errors(config)
        if error.path and not isinstance(error, schemas.SchemaDeprecationError)
    ]
    keys = {
        name.removeprefix("cc_"): list(definition.get("properties", ()))
        for name, definition in schema["$defs"].items()
        if name.startswith("cc_") or name == "base_config"
    }
    return {"invalid": invalid, "keys_by_module": keys}


def _explain(error: Any, deprecation: type) -> dict[str, Any]:
    """Of the forms that a value may take, describe the one to which it comes closest."""
    causes = [
        each
        for each in error.context
        if (each.path or each.validator != "type") and not isinstance(each, deprecation)
    ]
    if causes:
        closest = max(causes, key=lambda it: (len(it.path), it.validator == "additionalProperties"))
        return _explain(closest, deprecation)
    wants_text = (error.validator, error.validator_value) == ("type", "string")
    fix = "; put it in quotes" if wants_text and isinstance(error.instance, int | float) else ""
    return {"key": list(error.absolute_path), "why": error.message + fix}


def main(source: str, meta_data: str, *folders: str) -> None:
    sys.path += folders
    with suppress(ValueError):  # A compressed part can unpack to any size.
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    try:
        for name in ("cloudinit", "jsonschema"):
            import_module(name)
    except ImportError:
        sys.exit(NOT_INSTALLED)
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = _unpack(sys.stdin.buffer.read(), source, Path(meta_data), Path(folder))
        import_module("penstock.appliance.yaml_bounds").check(found["merged"], source)
        print(json.dumps(found | _validate(found["merged"]), default=str))
    except import_module("penstock.errors").PenstockError as error:
        sys.exit(str(error))
    except Exception as error:  # cloud-init raises this class itself.
        sys.exit(f"{source}: cloud-init cannot read this: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
