//! `semel redrive`. The records and the progress through the dead-letter topic are committed in one transaction.

mod letter;
mod plan;

use std::slice;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use semel::admin::OffsetAt;
use semel::{Client, Consumer, Isolation, ResetPolicy, TopicPartition, TransactionalProducer};

use self::letter::DeadLetter;
use self::plan::Plan;
use crate::backlog::Backlog;
use crate::connection::Connection;
use crate::flags::{ExecuteFlag, ProducerFlags};
use crate::output::{self, count};
use crate::reach;
use crate::shutdown::{Stop, until_signalled};

const LETTERS_PER_TRANSACTION: usize = 10_000;
/// After a run is killed, the topics' readers and a preview wait this long, unless another run starts.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Redrive {
    /// The dead-letter topic
    #[arg(short, long)]
    topic: String,
    /// The group that stores the progress, which is also the transactional id [default: semel-redrive-TOPIC]
    #[arg(short = 'G', long)]
    group: Option<String>,
    /// Pass over records that name no original topic, for good
    #[arg(long)]
    skip_foreign: bool,
    #[command(flatten)]
    execute: ExecuteFlag,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    producer: ProducerFlags,
}

impl Redrive {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = reach::client(&self.connection).await?;
        let (admin, group) = (client.admin(), self.group());
        let partitions = reach::partitions(&admin, slice::from_ref(&self.topic), None).await?;
        // First, since it fences an earlier run and settles that one's last transaction.
        let producer = if self.execute.is_given() { Some(self.producer(&client).await?) } else { None };
        // A record that fails again comes back to this topic, and must wait for another run.
        let mut backlog = Backlog::up_to(OffsetAt::StableEnd, &admin, &partitions).await?;
        let plan = Plan::make(&mut backlog, self.consumer(&client, &partitions).await?, &admin).await?;
        plan.check_progress(&admin, &group).await?;
        if let Some((records, partition, offset)) = &plan.foreign {
            let foreign = format!(
                "the header kafka_dlt-original-topic is missing from {}, first at offset {offset} of {partition}",
                count(*records, "record")
            );
            ensure!(self.skip_foreign, "{foreign}. Nothing was sent; --skip-foreign passes over such records");
            tracing::warn!("{foreign}");
        }
        self.execute.allows(|| plan.show())?;
        let Some(producer) = producer else {
            return plan
                .unreadable
                .map_or(Ok(()), Err)
                .context("move no offset until --execute has sent the letters before this");
        };

        let (mut consumer, mut sent) = (self.consumer(&client, &partitions).await?, 0);
        // The stored progress may have expired since it was checked.
        plan.starts.iter().try_for_each(|(partition, start)| consumer.seek(partition, *start))?;
        let outcome = until_signalled(async |stop| send(&plan, backlog, consumer, producer, stop, &mut sent).await);
        let outcome = outcome.await;
        let sent = count(sent, "dead letter");
        outcome.with_context(|| format!("stopped after {sent}; running it again sends the rest, and repeats none"))?;
        output::line(format_args!("Sent {sent} back."))?;
        plan.unreadable.map_or(Ok(()), Err).with_context(|| format!("the group {group} cannot go further"))
    }

    fn group(&self) -> String {
        self.group.clone().unwrap_or_else(|| format!("semel-redrive-{}", self.topic))
    }

    async fn producer(&self, client: &Client) -> anyhow::Result<TransactionalProducer> {
        let builder = TransactionalProducer::builder(client, self.group()).transaction_timeout(TRANSACTION_TIMEOUT);
        let builder = builder.properties(self.connection.properties()?)?;
        Ok(builder.producer(|producer| self.producer.apply(producer)).build().await?)
    }

    /// It takes no properties, which could only make it skip or repeat something.
    async fn consumer(&self, client: &Client, partitions: &[TopicPartition]) -> anyhow::Result<Consumer> {
        let builder = Consumer::builder(client).group(self.group()).assign(partitions.to_vec());
        let builder = builder.isolation(Isolation::ReadCommitted).reset_policy(ResetPolicy::Earliest);
        Ok(builder.max_batch_len(LETTERS_PER_TRANSACTION).build().await?)
    }
}

async fn send(
    plan: &Plan,
    mut backlog: Backlog,
    mut consumer: Consumer,
    mut producer: TransactionalProducer,
    mut stop: Stop,
    sent: &mut u64,
) -> anyhow::Result<()> {
    while !backlog.is_read() {
        ensure!(stop.try_recv().is_err(), "a signal came");
        let Some(portion) = backlog.poll(&mut consumer).await? else { continue };
        let (mut transaction, mut letters) = (producer.begin().await?, 0);
        // If any of these steps fails, the commit aborts and gives that cause.
        for letter in portion.messages.iter().filter_map(DeadLetter::of) {
            let partitions = plan.destinations.get(letter.topic).map_or(0, |it| it.partitions);
            drop(transaction.send(letter.original(partitions)).await);
            letters += 1;
        }
        drop(transaction.send_offsets(portion.offsets()).await);
        transaction.commit().await?;
        *sent += letters;
    }
    Ok(())
}
