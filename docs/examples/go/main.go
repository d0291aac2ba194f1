// Classifies its arguments, and prints one line of JSON for each. See docs/wire-format.md.
//
//	go run . [-url HOST:PORT] [-model NAME] [-aspect NAME] [-ca FILE [-cert FILE -key FILE]] TEXT...
package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"math/rand"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"classify/inference"
)

const maxRetries = 4

// description is the JSON in the first row of the output RELEASE.
type description struct {
	Release string
	Heads   []struct {
		Name   string
		Task   string // empty for a multiclass head
		Labels []string
	}
}

type prediction struct {
	Label         string             `json:"label,omitempty"`
	Labels        *[]string          `json:"labels,omitempty"`
	Score         *float32           `json:"score,omitempty"`
	Probabilities map[string]float32 `json:"probabilities,omitempty"`
}

type result struct {
	Heads     map[string]prediction `json:"heads"`
	Truncated bool                  `json:"truncated"`
	Release   string                `json:"release"`
}

func buildInput(name string, elements []string) *inference.ModelInferRequest_InferInputTensor {
	contents := &inference.InferTensorContents{}
	for _, element := range elements {
		contents.BytesContents = append(contents.BytesContents, []byte(element))
	}
	return &inference.ModelInferRequest_InferInputTensor{
		Name: name, Datatype: "BYTES", Shape: []int64{int64(len(elements)), 1}, Contents: contents,
	}
}

func buildRequest(model string, texts []string, aspect string) *inference.ModelInferRequest {
	request := &inference.ModelInferRequest{ModelName: model}
	request.Inputs = append(request.Inputs, buildInput("TEXT", texts))
	if aspect != "" {
		aspects := make([]string, len(texts))
		for index := range aspects {
			aspects[index] = aspect
		}
		request.Inputs = append(request.Inputs, buildInput("ASPECT", aspects))
	}
	return request
}

// sendRequest retries UNAVAILABLE with jittered backoff, until the deadline of ctx.
func sendRequest(
	ctx context.Context, client inference.GRPCInferenceServiceClient, request *inference.ModelInferRequest,
) (*inference.ModelInferResponse, error) {
	deadline, _ := ctx.Deadline()
	for attempt := 0; ; attempt++ {
		// With this parameter, the server drops the request once the caller no longer waits for it.
		timeout := &inference.InferParameter_Int64Param{Int64Param: time.Until(deadline).Microseconds()}
		request.Parameters = map[string]*inference.InferParameter{"timeout": {ParameterChoice: timeout}}
		response, err := client.ModelInfer(ctx, request)
		// Triton fails a whole batch for another caller's missing length prefix. bytes_contents has none.
		if strings.Contains(status.Convert(err).Message(), "incomplete string data") {
			attempt--
			continue
		}
		if status.Code(err) != codes.Unavailable || attempt == maxRetries {
			return response, err
		}
		select {
		case <-time.After(time.Duration(50+rand.Intn(50)) * time.Millisecond << attempt):
		case <-ctx.Done():
			return nil, err
		}
	}
}

// decodeStrings splits a BYTES tensor, in which each element follows its 4-byte little-endian length.
func decodeStrings(tensor []byte) (elements []string) {
	for len(tensor) > 0 {
		end := 4 + binary.LittleEndian.Uint32(tensor)
		elements, tensor = append(elements, string(tensor[4:end])), tensor[end:]
	}
	return elements
}

// parsePrediction reads one head's element of LABEL, and its columns of PROBS, which start at values[0].
func parsePrediction(task string, labelNames []string, label string, values []float32) (head prediction, err error) {
	if task == "regression" {
		return prediction{Score: &values[0]}, nil
	}
	head.Probabilities = map[string]float32{}
	for index, name := range labelNames {
		head.Probabilities[name] = values[index]
	}
	if task == "multilabel" {
		err = json.Unmarshal([]byte(label), &head.Labels)
	} else {
		head.Label = label
	}
	return head, err
}

func parseResults(response *inference.ModelInferResponse) (results []result, err error) {
	tensors := map[string][]byte{}
	for index, output := range response.Outputs {
		tensors[output.Name] = response.RawOutputContents[index]
	}
	var model description
	if err := json.Unmarshal([]byte(decodeStrings(tensors["RELEASE"])[0]), &model); err != nil {
		return nil, err
	}
	probabilities := make([]float32, len(tensors["PROBS"])/4)
	if err := binary.Read(bytes.NewReader(tensors["PROBS"]), binary.LittleEndian, probabilities); err != nil {
		return nil, err
	}
	labels := decodeStrings(tensors["LABEL"])
	for _, truncated := range tensors["TRUNCATED"] {
		heads := map[string]prediction{}
		for _, head := range model.Heads {
			if heads[head.Name], err = parsePrediction(head.Task, head.Labels, labels[0], probabilities); err != nil {
				return nil, err
			}
			labels, probabilities = labels[1:], probabilities[len(head.Labels):]
		}
		results = append(results, result{heads, truncated != 0, model.Release})
	}
	return results, nil
}

func loadCredentials(caPath, certPath, keyPath string) (grpc.DialOption, error) {
	if caPath == "" {
		return grpc.WithInsecure(), nil
	}
	pem, err := os.ReadFile(caPath)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	if !config.RootCAs.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s has no PEM certificate", caPath)
	}
	if certPath != "" {
		certificate, err := tls.LoadX509KeyPair(certPath, keyPath)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return grpc.WithTransportCredentials(credentials.NewTLS(config)), nil
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	url := flag.String("url", "127.0.0.1:8001", "the server's gRPC address")
	model := flag.String("model", "sentiment", "the model's name")
	aspect := flag.String("aspect", "", "for a model that takes aspects, the aspect of every text")
	caPath := flag.String("ca", "", "for TLS, the certificate authority's PEM file")
	certPath := flag.String("cert", "", "for mutual TLS, the client's certificate")
	keyPath := flag.String("key", "", "for mutual TLS, the client's key")
	timeout := flag.Duration("timeout", time.Minute, "the timeout of one request, including its retries")
	flag.Parse()

	transport, err := loadCredentials(*caPath, *certPath, *keyPath)
	exitOnError(err)
	// By default, gRPC would send every request to one address of a headless service.
	balancing := grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`)
	connection, err := grpc.Dial("dns:///"+*url, transport, balancing)
	exitOnError(err)
	defer connection.Close()
	client := inference.NewGRPCInferenceServiceClient(connection)

	ctx, cancel := context.WithTimeout(context.Background(), *timeout)
	response, err := client.ModelConfig(ctx, &inference.ModelConfigRequest{Name: *model})
	cancel()
	exitOnError(err)
	batchSize := int(response.Config.MaxBatchSize)

	for texts := flag.Args(); len(texts) > 0; texts = texts[batchSize:] {
		if batchSize > len(texts) {
			batchSize = len(texts)
		}
		ctx, cancel := context.WithTimeout(context.Background(), *timeout)
		response, err := sendRequest(ctx, client, buildRequest(*model, texts[:batchSize], *aspect))
		cancel()
		exitOnError(err)
		results, err := parseResults(response)
		exitOnError(err)
		for _, result := range results {
			exitOnError(json.NewEncoder(os.Stdout).Encode(result))
		}
	}
}
