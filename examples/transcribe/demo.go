package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
)

// demoFaults holds, for each mode, the faults of the primary and of any backup.
var demoFaults = map[string][][]fault{
	modeRetry:    {{rejectUpload, interruptUpload, dropResponse}},
	modeFallback: {{shutDown}, {dropResponse}},
	modePoll:     {{interruptUpload, dropResponse}},
	modeResend:   {{interruptUpload, interruptUpload}},
}

// runDemo sends j to loopback servers, and then checks their billing logs.
func runDemo(ctx context.Context, j job, output *console) error {
	if j.file == "" {
		dir, err := os.MkdirTemp("", "transcribe")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir) //nolint:errcheck // a leftover in the temporary directory is harmless
		j.file = filepath.Join(dir, "recording.wav")
		if err := os.WriteFile(j.file, generateRecording(), 0o600); err != nil {
			return err
		}
	}
	var servers []*server
	for i, script := range demoFaults[j.mode] {
		s, err := startServer([]string{"server", "backup"}[i], j.mode == modePoll, output, script...)
		if err != nil {
			return err
		}
		defer s.stop()
		if j.mode == modeResend {
			s.idempotencyHeader = ""
		}
		servers = append(servers, s)
	}
	j.primary = &servers[0].provider
	if len(servers) > 1 {
		j.backup = &servers[1].provider
	}

	var transcript strings.Builder
	if err := j.send(ctx, output, &transcript); err != nil {
		return err
	}
	output.printLine("\ntranscript: " + transcript.String())
	return checkBills(output, j.file, servers...)
}

// checkBills fails unless the servers billed one job in total, for the bytes at path.
func checkBills(output *console, path string, servers ...*server) error {
	var bills []string
	for _, s := range servers {
		serverBills := s.listBills()
		output.printLine(fmt.Sprintf("jobs billed by the %s: %d", s.name, len(serverBills)))
		bills = append(bills, serverBills...)
	}
	if len(bills) != 1 {
		return fmt.Errorf("%d jobs were billed for one recording", len(bills))
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // only read
	sum, err := computeHash(file)
	if err != nil {
		return err
	}
	output.printLine(fmt.Sprintf("SHA-256 on disk:  %s\nSHA-256 received: %s", sum, bills[0]))
	if sum != bills[0] {
		return errors.New("the hashes differ")
	}
	output.printLine("billed once, and the hashes match")
	return nil
}

// generateRecording returns a WAV file of a tone: 16-bit mono PCM.
func generateRecording() []byte {
	const (
		sampleRate, seconds, frequency = 48000, 180, 440
		dataBytes                      = 2 * sampleRate * seconds
	)
	le := binary.LittleEndian
	wav := le.AppendUint32(append(make([]byte, 0, 44+dataBytes), "RIFF"...), 36+dataBytes)
	wav = append(wav, "WAVEfmt "...)
	// The chunk's size, PCM and one channel, samples and bytes a second, and 2 bytes and 16 bits a sample.
	for _, word := range []uint32{16, 1 | 1<<16, sampleRate, 2 * sampleRate, 2 | 16<<16} {
		wav = le.AppendUint32(wav, word)
	}
	wav = le.AppendUint32(append(wav, "data"...), dataBytes)
	start := len(wav)
	for i := range sampleRate {
		wav = le.AppendUint16(wav, uint16(int16(8000*math.Sin(2*math.Pi*frequency*float64(i)/sampleRate))))
	}
	for range seconds - 1 {
		wav = append(wav, wav[start:start+2*sampleRate]...)
	}
	return wav
}
