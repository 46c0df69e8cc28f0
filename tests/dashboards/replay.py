"""Puts a past into a real Prometheus, with the shipped recording rules evaluated minute by minute as it goes.

promtool's backfill cannot do that: these rules read one another, and their own last value.
"""

import functools
import re
import struct
import urllib.request

import yaml

from tests.support.programs import ROOT

RECEIVE_WRITES = "--web.enable-remote-write-receiver"
STALE = struct.pack("<Q", 0x7FF0000000000002)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, payload):
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


@functools.cache
def _label(name, value):
    return _field(1, _field(1, name.encode()) + _field(2, value.encode()))


class Writer:
    """Prometheus's remote write. Like a scrape or a rule, a source marks the series that it stops giving as stale."""

    def __init__(self, server):
        self._url = f"{server.url}/api/v1/write"
        self._series = {}

    def write(self, source, seconds, samples):
        values = {
            b"".join(_label(*label) for label in sorted(labels.items())): struct.pack("<d", value)
            for labels, value in samples
        }
        changes = dict.fromkeys(self._series.get(source, ()), STALE) | values
        self._series[source] = values.keys()
        when = b"\x10" + _varint(1000 * seconds)
        body = b"".join(_field(1, labels + _field(2, b"\x09" + value + when)) for labels, value in changes.items())
        if body:
            one_snappy_literal = _varint(len(body)) + struct.pack("<BI", 63 << 2, len(body) - 1) + body
            urllib.request.urlopen(self._url, one_snappy_literal, timeout=120).close()


def recorded_names(text):
    return set(re.findall(r"\b[a-z]+:stepmeter_\w+:\w+", text))


def recording_rules():
    groups = yaml.safe_load((ROOT / "grafana" / "rules" / "stepmeter.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "record" in rule]


def rules_behind(names):
    """The rules that record those names, and all that they read, in the file's order."""
    rules = [rule for rule in recording_rules() if rule["record"] in names]
    read = names.union(*(recorded_names(rule["expr"]) for rule in rules))
    return rules if read == names else rules_behind(read)


def replay(server, scrapes, rules=()):
    writer = Writer(server)
    for seconds, samples in scrapes:
        writer.write("scrape", seconds, samples)
        for number, rule in enumerate(rules if seconds % 60 == 0 else ()):
            named = {"__name__": rule["record"], **rule.get("labels", {})}
            result = server.query(rule["expr"], time=seconds)
            writer.write(number, seconds, [(labels | named, value) for labels, value in result])
