// The benchmark's contender for franz-go.
package main

import (
	"context"
	"errors"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var background = context.Background()

var workloads = map[string]func(*pass){
	"produce":      produce,
	"one-by-one":   oneByOne,
	"transactions": transactions,
	"consume":      consume,
	"copy":         copyExactlyOnce,
}

func main() {
	if len(os.Args) < 2 || workloads[os.Args[1]] == nil {
		check(errors.New("usage: produce|one-by-one|transactions|consume|copy KEY=VALUE..."))
	}
	for _, pass := range readPasses(os.Args[2:]) {
		workloads[os.Args[1]](&pass)
	}
}

// loadMetadata connects, and fills the client's cache of metadata.
func loadMetadata(client *kgo.Client, topic string) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	must(client.RequestCachedMetadata(background, request, 0))
}
