locals {
  # The taints keep the head and the learners off spot machines, and everything else off the GPUs.
  node_groups = {
    system = { types = ["m6i.xlarge"], image = "AL2023_x86_64_STANDARD", capacity = "ON_DEMAND", min = 1, max = 4, taint = null }
    cpu    = { types = var.cpu_instance_types, image = "AL2023_x86_64_STANDARD", capacity = "SPOT", min = 0, max = var.max_cpu_nodes, taint = "rlpipe/spot" }
    gpu    = { types = [var.gpu_instance_type], image = "AL2023_x86_64_NVIDIA", capacity = "ON_DEMAND", min = 0, max = var.max_gpu_nodes, taint = "nvidia.com/gpu" }
  }
}

resource "aws_eks_cluster" "this" {
  name     = var.name
  version  = var.kubernetes_version
  role_arn = aws_iam_role.this["cluster"].arn
  access_config {
    authentication_mode                         = "API"
    bootstrap_cluster_creator_admin_permissions = true
  }
  vpc_config {
    subnet_ids              = aws_subnet.private[*].id
    endpoint_private_access = true
    public_access_cidrs     = var.admin_cidrs
  }
  depends_on = [aws_iam_role_policy_attachment.this]
}

resource "aws_eks_node_group" "this" {
  for_each        = local.node_groups
  cluster_name    = aws_eks_cluster.this.name
  node_group_name = each.key
  node_role_arn   = aws_iam_role.this["node"].arn
  subnet_ids      = [aws_subnet.private[0].id] # traffic between zones is billed
  instance_types  = each.value.types
  ami_type        = each.value.image
  capacity_type   = each.value.capacity
  disk_size       = 100
  labels          = each.key == "gpu" ? { "nvidia.com/gpu.present" = "true", "k8s.amazonaws.com/accelerator" = "nvidia" } : {}
  scaling_config {
    min_size     = each.value.min
    desired_size = each.value.min
    max_size     = each.value.max
  }
  dynamic "taint" {
    for_each = compact([each.value.taint])
    content {
      key    = taint.value
      effect = "NO_SCHEDULE"
    }
  }
  lifecycle {
    ignore_changes = [scaling_config[0].desired_size] # the autoscaler's to set
  }
  depends_on = [aws_route_table_association.private]
}

resource "aws_eks_addon" "pod_identity" {
  cluster_name = aws_eks_cluster.this.name
  addon_name   = "eks-pod-identity-agent"
  depends_on   = [aws_eks_node_group.this]
}

resource "helm_release" "kuberay" {
  name             = "kuberay-operator"
  repository       = "https://ray-project.github.io/kuberay-helm"
  chart            = "kuberay-operator"
  version          = "1.7.0"
  namespace        = "kuberay"
  create_namespace = true
  # By default KubeRay gives a job up for good when its head is away for five minutes, less than a new node takes.
  values     = [yamlencode({ env = [{ name = "RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS", value = "1800" }] })]
  depends_on = [aws_eks_node_group.this]
}

# KubeRay adds pods for the job's workers, and this adds nodes for the pods.
resource "helm_release" "autoscaler" {
  name       = "cluster-autoscaler"
  repository = "https://kubernetes.github.io/autoscaler"
  chart      = "cluster-autoscaler"
  version    = "9.52.1"
  namespace  = "kube-system"
  values = [yamlencode({
    autoDiscovery = { clusterName = aws_eks_cluster.this.name }
    awsRegion     = var.region
    image         = { tag = "v${var.kubernetes_version}.0" }
    extraArgs     = { expander = "least-waste" }
    rbac          = { serviceAccount = { name = "cluster-autoscaler" } }
  })]
  depends_on = [aws_eks_addon.pod_identity, aws_eks_pod_identity_association.autoscaler]
}

resource "helm_release" "gpus" {
  name       = "nvidia-device-plugin"
  repository = "https://nvidia.github.io/k8s-device-plugin"
  chart      = "nvidia-device-plugin"
  version    = "0.17.4"
  namespace  = "kube-system"
  depends_on = [aws_eks_node_group.this]
}
