package blob

// SilenceLimit lets a test be less patient.
var SilenceLimit = &silenceLimit
