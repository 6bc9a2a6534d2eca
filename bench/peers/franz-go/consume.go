package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const partitions = 6

// A fetchPool takes back the slices of a batch once each of its records is recycled.
type fetchPool struct {
	records, bytes sync.Pool
}

func (p *fetchPool) GetRecords(count int) []kgo.Record {
	if spare, ok := p.records.Get().(*[]kgo.Record); ok && cap(*spare) >= count {
		return *spare
	}
	return make([]kgo.Record, count)
}

func (p *fetchPool) PutRecords(records []kgo.Record) { p.records.Put(&records) }

// The client grows a slice that is too small, and returns the grown one.
func (p *fetchPool) GetDecompressBytes(compressed []byte, _ kgo.CompressionCodecType) []byte {
	if spare, ok := p.bytes.Get().(*[]byte); ok {
		return *spare
	}
	return make([]byte, 0, 4*len(compressed))
}

func (p *fetchPool) PutDecompressBytes(bytes []byte) { p.bytes.Put(&bytes) }

// Checking CRCs is the default.
func consumerOptions(p *pass) []kgo.Opt {
	return []kgo.Opt{
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxPartitionBytes(1 << 20),
		kgo.FetchMaxBytes(p.fetchBytes),
		kgo.FetchMaxWait(500 * time.Millisecond),
		kgo.FetchMinBytes(1),
		kgo.WithPools(&fetchPool{}),
	}
}

func consume(p *pass) {
	client := must(kgo.NewClient(append(consumerOptions(p), kgo.SeedBrokers(p.bootstrap), kgo.DisableClientMetrics())...))
	defer client.Close()
	loadMetadata(client, p.topic)
	starts := map[int32]kgo.Offset{}
	for partition := range int32(partitions) {
		starts[partition] = kgo.NewOffset().AtStart()
	}
	p.ready()
	client.AddConsumePartitions(map[string]map[int32]kgo.Offset{p.topic: starts})
	var seen tally
	for seen.count < p.records {
		fetches := client.PollFetches(background)
		check(fetches.Err())
		fetches.EachRecord(func(record *kgo.Record) {
			seen.add(record.Key, record.Value)
			record.Recycle()
		})
	}
	p.done(seen)
}

func copyExactlyOnce(p *pass) {
	options := append(producerOptions(p, p.outputTopic), consumerOptions(p)...)
	session := must(kgo.NewGroupTransactSession(append(options, kgo.TransactionalID(p.id), shortBackoff, kgo.ConsumerGroup(p.id))...))
	defer session.Close()
	connectProducer(session.Client(), p.outputTopic)
	p.ready()
	session.Client().AddConsumeTopics(p.topic)
	copied := 0
	for copied < p.records {
		fetches := session.PollFetches(background)
		check(session.Begin())
		interval, cancel := context.WithTimeout(background, p.commitInterval)
		for !errors.Is(fetches.Err0(), context.DeadlineExceeded) {
			copied += forward(session, fetches)
			if copied >= p.records || interval.Err() != nil {
				break
			}
			fetches = session.PollFetches(interval)
		}
		cancel()
		if !must(session.End(background, kgo.TryCommit)) {
			check(errors.New("a transaction was aborted"))
		}
	}
	p.done(tally{count: copied})
}

// forward produces the fetched records themselves, which saves a copy of each.
func forward(session *kgo.GroupTransactSession, fetches kgo.Fetches) int {
	check(fetches.Err())
	fetches.EachRecord(func(record *kgo.Record) {
		record.Timestamp = time.Time{}
		session.Produce(background, record, forwarded)
	})
	return fetches.NumRecords()
}

func forwarded(record *kgo.Record, err error) {
	check(err)
	record.Recycle()
}
