package sink_test

import (
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

// broker speaks as much of Kafka's protocol as a producer needs: one node, one partition and SASL PLAIN.
type broker struct {
	t       *testing.T
	address *net.TCPAddr
	refusal atomic.Int32 // the error code for a produce request
	records chan *kgo.Record
}

// brokerVersions are the last without tagged fields in the header.
var brokerVersions = map[kmsg.Key]int16{
	kmsg.Produce: 7, kmsg.Metadata: 7, kmsg.InitProducerID: 1, kmsg.SASLHandshake: 1, kmsg.SASLAuthenticate: 1, kmsg.ApiVersions: 2,
}

func startBroker(t *testing.T) *broker {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	pgtest.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	b := &broker{t: t, address: listener.Addr().(*net.TCPAddr), records: make(chan *kgo.Record, 100)}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go b.serve(conn)
		}
	}()
	return b
}

func (b *broker) serve(conn net.Conn) {
	defer conn.Close()
	var admitted bool
	for size := uint32(0); binary.Read(conn, binary.BigEndian, &size) == nil; {
		frame := make([]byte, size)
		if _, err := io.ReadFull(conn, frame); err != nil {
			return
		}
		request := kmsg.RequestForKey(int16(binary.BigEndian.Uint16(frame)))
		request.SetVersion(int16(binary.BigEndian.Uint16(frame[2:])))
		if kmsg.Key(request.Key()) != kmsg.ApiVersions && request.ReadFrom(frame[10+binary.BigEndian.Uint16(frame[8:]):]) != nil {
			return
		}
		answer := b.answer(request, &admitted).AppendTo(frame[4:8:8]) // after the correlation id
		if _, err := conn.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(answer))), answer...)); err != nil {
			return
		}
	}
}

func (b *broker) answer(request kmsg.Request, admitted *bool) kmsg.Response {
	response := request.ResponseKind()
	switch r := response.(type) {
	case *kmsg.ApiVersionsResponse:
		for key, version := range brokerVersions {
			r.ApiKeys = append(r.ApiKeys, kmsg.ApiVersionsResponseApiKey{ApiKey: key.Int16(), MaxVersion: version})
		}
		if r.Version > brokerVersions[kmsg.ApiVersions] {
			r.Version, r.ErrorCode = 0, kerr.UnsupportedVersion.Code
		}
	case *kmsg.SASLAuthenticateResponse:
		*admitted = string(request.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes) == "\x00app\x00password"
	case *kmsg.MetadataResponse:
		r.Brokers = []kmsg.MetadataResponseBroker{{Host: "127.0.0.1", Port: int32(b.address.Port)}}
		for _, topic := range request.(*kmsg.MetadataRequest).Topics {
			r.Topics = append(r.Topics, kmsg.MetadataResponseTopic{Topic: topic.Topic, Partitions: make([]kmsg.MetadataResponseTopicPartition, 1)})
		}
	case *kmsg.InitProducerIDResponse:
		r.ProducerID = 1
	case *kmsg.ProduceResponse:
		produce := request.(*kmsg.ProduceRequest)
		if !*admitted || produce.Acks != -1 {
			b.t.Errorf("a request with acks %d, from a client that was admitted: %v", produce.Acks, *admitted)
		}
		r.Topics = []kmsg.ProduceResponseTopic{b.store(produce.Topics[0])}
	}
	return response
}

func (b *broker) store(topic kmsg.ProduceRequestTopic) kmsg.ProduceResponseTopic {
	code := int16(b.refusal.Load())
	if code == 0 {
		partition, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{Topic: topic.Topic},
			&kmsg.FetchResponseTopicPartition{RecordBatches: topic.Partitions[0].Records}, kgo.DefaultDecompressor(), nil)
		for _, record := range partition.Records {
			b.records <- record
		}
	}
	return kmsg.ProduceResponseTopic{Topic: topic.Topic, Partitions: []kmsg.ProduceResponseTopicPartition{{ErrorCode: code}}}
}

func TestKafkaCountsOnlyWhatAllReplicasHave(t *testing.T) {
	t.Parallel()
	b := startBroker(t)
	b.refusal.Store(int32(kerr.TopicAuthorizationFailed.Code))
	n := startNode(t, sink.Kafka{Brokers: []string{b.address.String()}, Topic: "shop.reminders", SASL: sink.SASLPlain, User: "app", Password: "password"}, 10*time.Second)
	n.await(0, "TOPIC_AUTHORIZATION_FAILED")
	b.refusal.Store(0)
	n.await(1, "")

	record, headers := <-b.records, map[string]string{}
	for _, header := range record.Headers {
		headers[header.Key] = string(header.Value)
	}
	if n.checkMessage(record.Value, func(name string) string { return headers[name] }); string(record.Key) != key || record.Topic != "shop.reminders" {
		t.Errorf("%+v", record)
	}
}
