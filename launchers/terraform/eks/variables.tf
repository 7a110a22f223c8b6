variable "admin_cidrs" {
  description = "The ranges that may reach the Kubernetes API, such as [\"203.0.113.7/32\"]."
  type        = list(string)
  validation {
    condition     = length(var.admin_cidrs) > 0 && alltrue([for cidr in var.admin_cidrs : try(tonumber(split("/", cidr)[1]) >= 8, false)])
    error_message = "Give your own address, such as 203.0.113.7/32, and not the world."
  }
}

variable "name" {
  type    = string
  default = "rlpipe"
}

variable "region" {
  type    = string
  default = "us-east-1"
}

variable "kubernetes_version" {
  type    = string
  default = "1.34"
}

variable "namespace" {
  description = "Where the jobs run. Its service account rlpipe may use the bucket."
  type        = string
  default     = "default"
}

variable "cpu_instance_types" {
  description = "Spot machines for env runners, all of one size."
  type        = list(string)
  default     = ["c6i.4xlarge", "c6a.4xlarge", "c5.4xlarge"]
}

variable "max_cpu_nodes" {
  type    = number
  default = 16
}

variable "gpu_instance_type" {
  type    = string
  default = "g5.2xlarge"
}

variable "max_gpu_nodes" {
  type    = number
  default = 4
}
