package sink_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"waybill/internal/certs"
	"waybill/internal/lease/leasetest"
	"waybill/internal/pgtest"
	"waybill/internal/task"
	"waybill/internal/timers/sink"
)

const kafkaTopic = "shop.reminders"

func startKafka(t *testing.T, options ...kfake.Opt) (*kfake.Cluster, sink.Kafka) {
	cluster, err := kfake.NewCluster(append(options, kfake.NumBrokers(1), kfake.SeedTopics(1, kafkaTopic))...)
	pgtest.Must(t, err)
	t.Cleanup(cluster.Close)
	return cluster, sink.Kafka{Brokers: cluster.ListenAddrs(), Topic: kafkaTopic}
}

func open(t *testing.T, target sink.Target) sink.Sink {
	out, err := target.Open()
	pgtest.Must(t, err)
	t.Cleanup(out.Close)
	return out
}

// awaitRefusal sends in short attempts until one fails with the given words.
func awaitRefusal(t *testing.T, target sink.Target, m sink.Message, words string) {
	t.Helper()
	out := open(t, target)
	pgtest.Eventually(t, func() error {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		err := out.Send(ctx, m)
		if text := fmt.Sprint(err); err == nil || strings.Contains(text, "hunter2") {
			t.Fatalf("got %v, want %q", err, words)
		} else if !strings.Contains(text, words) {
			return err
		}
		return nil
	})
}

// incompressible is text that a batch's compression does not shrink.
func incompressible(size int) []byte {
	var text []byte
	for len(text) < size {
		text = append(text, rand.Text()...)
	}
	return text
}

func TestKafkaCountsOnlyWhatAllReplicasHave(t *testing.T) {
	t.Parallel()
	cluster, target := startKafka(t)
	allowed, allow := context.WithCancel(t.Context())
	defer allow()
	cluster.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		produce := request.(*kmsg.ProduceRequest)
		if produce.Acks != -1 {
			t.Errorf("a request with acks %d", produce.Acks)
		}
		refusal := produce.ResponseKind().(*kmsg.ProduceResponse)
		refusal.Topics = []kmsg.ProduceResponseTopic{{
			Topic: kafkaTopic, TopicID: produce.Topics[0].TopicID,
			Partitions: []kmsg.ProduceResponseTopicPartition{{ErrorCode: kerr.TopicAuthorizationFailed.Code}},
		}}
		return refusal, nil, allowed.Err() == nil
	})
	n := startNode(t, target, 10*time.Second)
	n.await(0, "TOPIC_AUTHORIZATION_FAILED")
	allow()
	n.await(1, "")

	consumer, err := kgo.NewClient(kgo.SeedBrokers(target.Brokers...), kgo.ConsumeTopics(kafkaTopic))
	pgtest.Must(t, err)
	defer consumer.Close()
	record, headers := consumer.PollRecords(t.Context(), 1).Records()[0], map[string]string{}
	for _, header := range record.Headers {
		headers[header.Key] = string(header.Value)
	}
	if n.checkMessage(record.Value, func(name string) string { return headers[name] }); string(record.Key) != key {
		t.Errorf("%+v", record)
	}
}

func TestKafkaOverTLSWithEachMechanism(t *testing.T) {
	t.Parallel()
	certificate := leasetest.NewCertificate(t)
	mechanisms := []string{sink.SASLPlain, sink.SASLScram256, sink.SASLScram512}
	options := []kfake.Opt{kfake.EnableSASL(), kfake.TLS(&tls.Config{
		Certificates: certificate.Client.Certificates, ClientCAs: certificate.Client.RootCAs, ClientAuth: tls.RequireAndVerifyClientCert,
	})}
	for _, mechanism := range mechanisms {
		options = append(options, kfake.Superuser(strings.ToUpper(mechanism), "app", "hunter2"))
	}
	_, target := startKafka(t, options...)
	target.Files = certs.Files{CA: certificate.CertFile, Cert: certificate.CertFile, Key: certificate.KeyFile}
	target.User, target.Password = "app", "hunter2"
	for _, target.SASL = range mechanisms {
		pgtest.Must(t, open(t, target).Send(t.Context(), sink.Message{}))
	}

	wrongPassword, wrongAuthority := target, target
	wrongPassword.Password, wrongAuthority.Files.CA = "hunter22", leasetest.NewCertificate(t).CertFile
	awaitRefusal(t, wrongPassword, sink.Message{}, "broker "+target.Brokers[0])
	awaitRefusal(t, wrongAuthority, sink.Message{}, "unknown authority")
}

func TestKafkaTakesWhateverTheBrokerDoes(t *testing.T) {
	t.Parallel()
	_, roomy := startKafka(t, kfake.BrokerConfigs(map[string]string{"message.max.bytes": fmt.Sprint(17 << 20)}))
	pgtest.Must(t, open(t, roomy).Send(t.Context(), sink.Message{Payload: incompressible(16 << 20)}))

	// Messages that each fit the broker's limit must not be gathered into a batch that does not.
	for limit, size := range map[int]int{1 << 20: 500 << 10, 2 << 20: 1500 << 10} {
		_, target := startKafka(t, kfake.BrokerConfigs(map[string]string{"message.max.bytes": fmt.Sprint(limit)}))
		out := open(t, target)
		var senders task.Group
		for range 8 {
			payload := incompressible(size)
			senders.Go(func() error { return out.Send(t.Context(), sink.Message{Payload: payload}) })
		}
		pgtest.Must(t, senders.Wait())
		awaitRefusal(t, target, sink.Message{Payload: incompressible(3 << 20)}, "raise max.message.bytes")
	}
}
