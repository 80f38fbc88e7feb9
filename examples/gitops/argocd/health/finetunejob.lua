-- The health of a FineTuneJob, for Argo CD. It needs none of Lua's optional libraries.
local status = obj.status or {}
if status.phase == nil or status.observedGeneration ~= obj.metadata.generation then
  return {status = "Progressing", message = "Waiting for the kubetune operator to see this spec."}
end

local message = ""
for _, condition in ipairs(status.conditions or {}) do
  if condition.type == "Ready" then
    message = condition.message
  end
end
if status.phase == "Running" and status.display ~= nil and status.display.step ~= nil then
  message = "Step " .. status.display.step .. ". " .. message
end

local settled = {Succeeded = "Healthy", Failed = "Degraded", Suspended = "Suspended"}
return {status = settled[status.phase] or "Progressing", message = message}
