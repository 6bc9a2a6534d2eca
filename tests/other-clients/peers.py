"""`semel broker`, Java's client and Kafka's tools, as processes. scripts/test-other-clients sets the variables."""

import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

PATIENCE_SECONDS = 60

# The options favour a quick start, and keep the JVM's own warnings out of the answers.
JAVA = [
    *("java", "-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xlog:disable"),
    *("-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-Dlog4j2.statusLoggerLevel=OFF"),
    *("-cp", os.environ["SEMEL_TEST_CLASSPATH"]),
]


@contextmanager
def running(command: Sequence[str]) -> Iterator[tuple[IO[str], IO[str]]]:
    """Yields a process's input and output, and kills it afterwards."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        assert process.stdin and process.stdout
        try:
            yield process.stdin, process.stdout
        finally:
            process.kill()


@contextmanager
def broker(flags: str) -> Iterator[str]:
    """Yields the bootstrap list."""
    with running([os.environ["SEMEL_TEST_BINARY"], "broker", "--listen", "0", *flags.split()]) as (_, output):
        bootstrap = output.readline().strip()
        assert bootstrap, "semel broker did not start"
        yield bootstrap


def tool(name: str, bootstrap: str, flags: str) -> list[str]:
    """Runs one of Kafka's command-line tools, and returns the lines that are not blank."""
    command = [*JAVA, f"org.apache.kafka.tools.{name}", "--bootstrap-server", bootstrap, *flags.split()]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=PATIENCE_SECONDS)
    return [line for line in done.stdout.splitlines() if line.strip()]


class JavaPeer:
    """Drives tests/interop/Peer.java."""

    def __init__(self, commands: IO[str], answers: IO[str]) -> None:
        self.commands = commands
        self.answers = answers

    def run(self, command: str) -> list[str]:
        print(command, file=self.commands)
        lines = []
        while (line := self.answers.readline()) != "ok\n":
            assert line, f"the JVM ended at `{command}`; its error is above"
            lines.append(line.strip())
        return lines

    def write(self, topic: str, value: str, timestamp: int) -> None:
        self.run(f"send {topic} {timestamp} null {value.encode().hex()}")
        self.run("flush")

    def read(self, topic: str, end: int, isolation: str) -> list[str]:
        lines = self.run(f"read {topic} {end} isolation.level={isolation} fetch.max.wait.ms=50")
        return [bytes.fromhex(line.split()[2]).decode() for line in lines]


class JavaMember:
    """Follows tests/interop/Member.java, which commits what it has read."""

    def __init__(self, lifeline: IO[str], records: IO[str]) -> None:
        self.values: list[str] = []
        self.lifeline = lifeline
        self.reader = threading.Thread(target=self.collect, args=[records], daemon=True)
        self.reader.start()

    def collect(self, records: IO[str]) -> None:
        for line in records:
            self.values.append(line.split()[1])

    def leave(self) -> None:
        self.lifeline.close()
        self.reader.join(PATIENCE_SECONDS)
        assert not self.reader.is_alive(), "Java's member did not leave"
