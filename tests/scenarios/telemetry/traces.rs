//! Trace headers on their way through a pipeline.

use std::future::ready;

use semel::{Message, Pipeline, Record};

use crate::pool::shop::*;
use crate::support::*;

const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

/// The headers of three outputs of one traced order: a new record, a copy, and one with a trace of its own.
async fn headers_of_outputs(kafka: &Kafka, configure: fn(Pipeline) -> Pipeline) -> Vec<String> {
    let shop = Shop::open(kafka, 1).await;
    let order = Record::to(&shop.orders).header("traceparent", PARENT).header("tracestate", "a=1").header("b3", "0");
    kafka.write_records([order]).await;
    let topic = shop.invoices.clone();
    let handler = move |order: Message| {
        let new = Record::to(topic.clone());
        let outputs = [new.clone(), invoice(&order), new.header("traceparent", "own")];
        ready(Ok(outputs.map(|output| output.partition(0)).into()))
    };
    let pipeline = shop.pipeline(configure, handler);
    shop.has_committed(1).await;
    pipeline.stop().await.unwrap();

    let show =
        |(name, value): (&[u8], Option<&[u8]>)| format!("{}:{} ", name.escape_ascii(), value.unwrap().escape_ascii());
    let invoices = kafka.read_committed(&shop.invoices).await;
    invoices.iter().map(|invoice| String::from_iter(invoice.headers().map(show)).replace(PARENT, "parent")).collect()
}

#[test]
fn an_output_takes_over_its_inputs_trace_unless_it_has_one() {
    on_any_cluster(async |kafka| {
        assert_eq!(
            headers_of_outputs(&kafka, |pipeline| pipeline).await,
            ["traceparent:parent tracestate:a=1 ", "traceparent:parent tracestate:a=1 b3:0 ", "traceparent:own "]
        );
    });
}

#[test]
fn other_headers_can_be_chosen() {
    on_embedded(async |kafka, _| {
        assert_eq!(headers_of_outputs(&kafka, |pipeline| pipeline.trace_headers(["b3"])).await[0], "b3:0 ");
    });
}
