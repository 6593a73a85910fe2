package console

import (
	"maps"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// series names metrics waybill_SUBSYSTEM_NAME, with the labels gathered so far.
type series struct {
	out       chan<- prometheus.Metric
	subsystem string
	labels    prometheus.Labels
}

func (m series) of(subsystem string) series {
	m.subsystem = subsystem
	return m
}

func (m series) with(label, value string) series {
	labels := prometheus.Labels{label: strings.ToValidUTF8(value, "?")}
	maps.Copy(labels, m.labels)
	m.labels = labels
	return m
}

func (m series) emit(name, help string, kind prometheus.ValueType, value float64) {
	description := prometheus.NewDesc(prometheus.BuildFQName("waybill", m.subsystem, name), help, nil, m.labels)
	metric, err := prometheus.NewConstMetric(description, kind, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(description, err)
	}
	m.out <- metric
}

func (m series) gauge(name, help string, value int64) {
	m.emit(name, help, prometheus.GaugeValue, float64(value))
}

func (m series) counter(name, help string, value int64) {
	m.emit(name+"_total", help, prometheus.CounterValue, float64(value))
}

func (m series) flag(name, help string, set bool) {
	var value int64
	if set {
		value = 1
	}
	m.gauge(name, help, value)
}

func (m series) timestamp(name, help string, t *time.Time) {
	if t != nil {
		m.emit(name+"_timestamp_seconds", help, prometheus.GaugeValue, float64(t.UnixMilli())/1000)
	}
}

// oneOf exports 1 for the present value and 0 for the others, labelled by name's last word.
func oneOf[T ~string](m series, name, help string, present T, all ...T) {
	label := name[strings.LastIndexByte(name, '_')+1:]
	for _, value := range all {
		m.with(label, string(value)).flag(name, help, value == present)
	}
}
