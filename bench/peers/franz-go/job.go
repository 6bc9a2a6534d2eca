package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
)

// A job is the command line that bench/README.md describes.
type job struct {
	bootstrap      string
	corpus         []byte
	size           int
	codec          string
	linger         time.Duration
	perTransaction int
	commitInterval time.Duration
	fetchBytes     int32
}

// A pass is one run of the workload: the warm-up or the measured one.
type pass struct {
	job
	topic       string
	outputTopic string
	id          string
	records     int
	isMeasured  bool
}

// A tally is what a contender reports with "done".
type tally struct {
	count int
	sum   uint64
}

func (t *tally) add(key, value []byte) {
	t.count++
	t.sum += binary.BigEndian.Uint64(key) + uint64(len(value)) + uint64(value[len(value)-1])
}

// check ends the process on any error: a run that met one measures nothing.
func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "franz-go:", err)
		os.Exit(1)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func readPasses(words []string) []pass {
	arguments := map[string]string{}
	for _, word := range words {
		key, value, _ := strings.Cut(word, "=")
		arguments[key] = value
	}
	text := func(key string) string {
		if arguments[key] == "" {
			check(fmt.Errorf("%s= is missing", key))
		}
		return arguments[key]
	}
	number := func(key string) int {
		if text(key) == "-" {
			return 0
		}
		return must(strconv.Atoi(text(key)))
	}
	shared := job{
		bootstrap:      text("bootstrap"),
		corpus:         must(os.ReadFile(text("corpus"))),
		size:           number("size"),
		codec:          text("codec"),
		linger:         time.Duration(number("linger_ms")) * time.Millisecond,
		perTransaction: number("per_transaction"),
		commitInterval: time.Duration(number("commit_ms")) * time.Millisecond,
		fetchBytes:     int32(number("fetch_mib")) << 20,
	}
	var passes []pass
	for _, prefix := range []string{"warm_", ""} {
		if records := number(prefix + "records"); records > 0 {
			passes = append(passes, pass{
				job:         shared,
				topic:       text(prefix + "topic"),
				outputTopic: text(prefix + "output_topic"),
				id:          prefix + text("id"),
				records:     records,
				isMeasured:  prefix == "",
			})
		}
	}
	return passes
}

// value is the value of the record whose key is index.
func (j *job) value(index int) []byte {
	start := index * j.size % len(j.corpus)
	return j.corpus[start : start+j.size]
}

func (p *pass) ready() {
	if p.isMeasured {
		fmt.Println("ready")
		must(bufio.NewReader(os.Stdin).ReadString('\n'))
	}
}

func (p *pass) done(result tally) {
	if p.isMeasured {
		fmt.Println("done", result.count, result.sum)
		must(io.Copy(io.Discard, os.Stdin))
	}
}
