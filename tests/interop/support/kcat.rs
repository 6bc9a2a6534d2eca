//! librdkafka, through `kcat`.

use std::process::Stdio;

use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{Entry, Kafka, in_time};

pub struct Kcat<'a>(pub &'a Kafka);

/// A record as `kcat -J` prints it.
#[derive(Deserialize)]
struct Envelope {
    partition: i32,
    ts: i64,
    key: Option<String>,
    payload: Option<String>,
    /// Names and values, in turn.
    #[serde(default)]
    headers: Vec<Option<String>>,
}

pub(super) fn command(kafka: &Kafka) -> Command {
    let mut command = Command::new("kcat");
    // An empty configuration file stands in for the user's own.
    command.args(["-F", "/dev/null", "-b", &kafka.bootstrap]).stdin(Stdio::piped()).kill_on_drop(true);
    command
}

impl Kcat<'_> {
    /// Writes a record for each line, which is `KEY:VALUE`, or a value alone for a null key.
    pub async fn write(&self, topic: &str, options: &[&str], lines: &str) {
        self.run(&[&["-P", "-t", topic, "-K", ":"], options].concat(), lines).await;
    }

    /// Reads a whole topic, whose records must be UTF-8, and returns each with its partition.
    pub async fn read(&self, topic: &str) -> Vec<(i32, Entry)> {
        let options = ["-C", "-t", topic, "-e", "-q", "-J", "-X", "check.crcs=true", "-X", "fetch.wait.max.ms=50"];
        let entry = |line| {
            let Envelope { partition, ts, key, payload, headers } = serde_json::from_str(line).unwrap();
            let entry = Entry { key: key.map(Vec::from), value: payload.map(Vec::from), ..Entry::at(ts) };
            let add =
                |entry: Entry, pair: &[Option<String>]| entry.header(pair[0].as_ref().unwrap(), pair[1].as_deref());
            (partition, headers.chunks(2).fold(entry, add))
        };
        self.run(&options, "").await.lines().map(entry).collect()
    }

    async fn run(&self, options: &[&str], input: &str) -> String {
        let mut process = command(self.0)
            .args(options)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("kcat must be installed");
        let task = format!("kcat {}", options.join(" "));
        let exchange = async {
            process.stdin.take().unwrap().write_all(input.as_bytes()).await?;
            process.wait_with_output().await
        };
        let output = in_time(&task, exchange).await.expect(&task);
        assert!(output.status.success(), "{task} failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}
