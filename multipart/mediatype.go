package multipart

import (
	"mime"
	"path"
	"strings"
)

const binaryType = "application/octet-stream"

// mediaTypes takes precedence over package mime, whose result for audio and video depends on the
// machine: none in a bare container, audio/x-wav on some desktops. Servers that accept recordings
// often check the type.
var mediaTypes = map[string]string{
	".3gp":  "video/3gpp",
	".aac":  "audio/aac",
	".aif":  "audio/aiff",
	".aiff": "audio/aiff",
	".amr":  "audio/amr",
	".avi":  "video/x-msvideo",
	".caf":  "audio/x-caf",
	".flac": "audio/flac",
	".m4a":  "audio/mp4",
	".m4b":  "audio/mp4",
	".m4v":  "video/mp4",
	".mka":  "audio/x-matroska",
	".mkv":  "video/x-matroska",
	".mov":  "video/quicktime",
	".mp3":  "audio/mpeg",
	".mp4":  "video/mp4",
	".mpeg": "video/mpeg",
	".mpg":  "video/mpeg",
	".mpga": "audio/mpeg",
	".oga":  "audio/ogg",
	".ogg":  "audio/ogg",
	".ogv":  "video/ogg",
	".opus": "audio/ogg",
	".wav":  "audio/wav",
	".weba": "audio/webm",
	".webm": "video/webm",
	".wma":  "audio/x-ms-wma",

	// Common uploads that must not depend on the machine either.
	".csv": "text/csv",
	".gz":  "application/gzip",
	".txt": "text/plain",
	".zip": "application/zip",
}

func getMediaType(filename string) string {
	ext := strings.ToLower(path.Ext(filename))
	if ext == "" {
		return binaryType
	}
	if mediaType, ok := mediaTypes[ext]; ok {
		return mediaType
	}
	// Package mime declares all text to be UTF-8, which a file name does not imply.
	if mediaType, _, _ := strings.Cut(mime.TypeByExtension(ext), ";"); mediaType != "" {
		return mediaType
	}
	return binaryType
}
